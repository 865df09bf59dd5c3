"""Runs the stages of a model out of order."""

from sg.engine.engine import Engine

__all__ = ["Engine"]

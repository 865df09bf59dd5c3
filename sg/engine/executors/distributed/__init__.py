"""Stages in several processes, on one host or many."""

from sg.engine.executors.distributed.executor import Distributed

__all__ = ["Distributed"]

"""Injecting gradients at the cuts of a model."""

from sg.injection.construction import decouple
from sg.injection.decoupled import Decoupled
from sg.injection.injector import GradientInjector

__all__ = ["Decoupled", "GradientInjector", "decouple"]

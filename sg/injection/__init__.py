"""Cutting a model, and injecting gradients at the cuts."""

from sg.injection.construction import decouple
from sg.injection.decoupled import Decoupled
from sg.injection.injector import GradientInjector
from sg.injection.placement import Balanced, Every
from sg.injection.survey import Candidate, survey

__all__ = ["Balanced", "Candidate", "Decoupled", "Every", "GradientInjector", "decouple", "survey"]

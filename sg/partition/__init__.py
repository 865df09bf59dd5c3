"""Where a model can be cut, what crosses each cut, and how the piece between two cuts is run."""

from sg.partition.deferral import deferred
from sg.partition.placement import Balanced, Every
from sg.partition.survey import Candidate, survey

__all__ = ["Balanced", "Candidate", "Every", "deferred", "survey"]

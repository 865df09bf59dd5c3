"""Synthetic gradients through time: truncated BPTT with a predictor at each window's edge."""

from sg.recurrent.edge import WindowEdge
from sg.recurrent.network import Recurrent, Stepped
from sg.recurrent.targets import upcoming_targets

__all__ = ["Recurrent", "Stepped", "WindowEdge", "upcoming_targets"]

"""Optimisers that treat a model's parameters by their role."""

from sg.optim.orthogonal import muon

__all__ = ["muon"]

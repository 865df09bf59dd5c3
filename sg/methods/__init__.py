"""Learning rules for the engine."""

from sg.methods.backprop import Backprop
from sg.methods.base import Method, Worker
from sg.methods.dni import DNI
from sg.methods.frozen import Frozen

__all__ = ["DNI", "Backprop", "Frozen", "Method", "Worker"]

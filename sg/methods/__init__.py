"""Learning rules for the engine."""

from sg.methods.backprop import Backprop
from sg.methods.base import Method, Worker
from sg.methods.delayed import Delayed
from sg.methods.dfa import DFA
from sg.methods.dni import DNI
from sg.methods.frozen import Frozen
from sg.methods.local import Local
from sg.methods.recurrent import RecurrentDNI
from sg.methods.sg_prop import SGProp
from sg.methods.sobolev import Sobolev
from sg.methods.sparse import Sparse
from sg.methods.two_networks import TwoNetworks
from sg.methods.unlocked import Unlocked

__all__ = [
    "DFA",
    "DNI",
    "Backprop",
    "Delayed",
    "Frozen",
    "Local",
    "Method",
    "RecurrentDNI",
    "SGProp",
    "Sobolev",
    "Sparse",
    "TwoNetworks",
    "Unlocked",
    "Worker",
]

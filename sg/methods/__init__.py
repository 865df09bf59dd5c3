"""Learning rules for the engine, and what a new one is made of."""

from sg.methods.accumulate_bp import AccumulateBP
from sg.methods.backprop import Backprop
from sg.methods.base import Method, Worker, forward_op, locked_plan, merged, to_previous
from sg.methods.corrected import Corrected, CorrectedWorker
from sg.methods.delayed import Delayed, DelayedWorker
from sg.methods.dfa import DFA, DFAWorker
from sg.methods.dni import DNI, DNIWorker, Predicting, unlocked_plan
from sg.methods.frozen import Frozen, FrozenWorker
from sg.methods.local import Local, LocalWorker
from sg.methods.recurrent import RecurrentDNI, RecurrentWorker
from sg.methods.sg_prop import SGProp, SGPropWorker
from sg.methods.sobolev import Sobolev, SobolevWorker
from sg.methods.sparse import Sparse, SparseWorker
from sg.methods.two_networks import FastWorker, TwoNetworks
from sg.methods.unlocked import Unlocked, UnlockedWorker
from sg.stages.schedule import BATCH, Op, PlanContext
from sg.stages.stage import Stage, Tape

__all__ = [
    "BATCH",
    "DFA",
    "DNI",
    "AccumulateBP",
    "Backprop",
    "Corrected",
    "CorrectedWorker",
    "DFAWorker",
    "DNIWorker",
    "Delayed",
    "DelayedWorker",
    "FastWorker",
    "Frozen",
    "FrozenWorker",
    "Local",
    "LocalWorker",
    "Method",
    "Op",
    "PlanContext",
    "Predicting",
    "RecurrentDNI",
    "RecurrentWorker",
    "SGProp",
    "SGPropWorker",
    "Sobolev",
    "SobolevWorker",
    "Sparse",
    "SparseWorker",
    "Stage",
    "Tape",
    "TwoNetworks",
    "Unlocked",
    "UnlockedWorker",
    "Worker",
    "forward_op",
    "locked_plan",
    "merged",
    "to_previous",
    "unlocked_plan",
]

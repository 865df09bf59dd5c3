"""The two things that a recorded operation leaves to Python: seeding, and the optimiser's update."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Protocol

from torch import Tensor

if TYPE_CHECKING:
    from sg.stages.part import Part

Gradients = Sequence[Tensor | None]
LearnersCall = Callable[[Gradients], Gradients]


class Recorder(Protocol):
    def updating(self, function: LearnersCall, tensors: Gradients) -> Gradients:
        """Makes the call, which a replay is to make again."""

    def refuse(self, reason: str) -> None:
        """The step must not be replayed."""

    def seeded(self, part: "Part", phase: str, batch: object) -> AbstractContextManager[None]:
        """Around each call that may draw random numbers."""


RECORDER: ContextVar[Recorder | None] = ContextVar("sg_recorder", default=None)


def in_python(function: LearnersCall, tensors: Gradients) -> Gradients:
    recorder = RECORDER.get()
    return function(tensors) if recorder is None else recorder.updating(function, tensors)

"""The two things that a recorded operation leaves to Python: seeding, and the optimiser's update."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Protocol

from torch import Tensor

if TYPE_CHECKING:
    from sg.stages.learner import Learner
    from sg.stages.part import Part


class Recorder(Protocol):
    def updating(
        self, learner: "Learner", gradients: Sequence[Tensor | None]
    ) -> AbstractContextManager[None]:
        """Around each update."""

    def seeded(self, part: "Part", phase: str, batch: object) -> AbstractContextManager[None]:
        """Around each call that may draw random numbers."""


RECORDER: ContextVar[Recorder | None] = ContextVar("sg_recorder", default=None)

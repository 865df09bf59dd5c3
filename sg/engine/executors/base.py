"""What the engine asks of an executor."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from sg.engine.job import Job
from sg.methods.base import Worker


class Executor:
    """Decides where and when tasks run. It knows nothing of the method, and cannot change the result."""

    name: str
    rank, ranks = 0, 1
    """This process, and how many share the stages."""
    overlaps = True
    """Whether it may begin a batch before the last one has finished."""

    def prepare(self, costs: Sequence[float], settings: dict[str, Any]) -> None:
        """Called once, with each stage's cost and, as plain values, the settings that decide the result."""

    def attach(self, workers: Sequence[Worker]) -> None:
        """Called before the first job, and again after the engine has loaded a state."""

    def owners(self, stages: int) -> Sequence[int]:
        """Each stage's rank."""
        return [0] * stages

    def run(self, job: Job) -> None:
        raise NotImplementedError

    def refresh(self, everything: bool = False) -> None:
        """Update the weights of stages that ran elsewhere; with `everything`, all of their state."""

    def exclusive_access(self) -> AbstractContextManager[None]:
        """For a reader that changes the stages and puts them back: they are current, and its alone."""
        return nullcontext()

    def broadcast_state(self, state: Any) -> Any:
        """The state that every process is to load."""
        return state

    def describe(self) -> dict[str, Any]:
        return {"name": self.name}

    def close(self) -> None:
        """Release whatever outlives a job."""

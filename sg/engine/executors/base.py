"""What the engine asks of an executor."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from sg.engine.job import Job, Messages
from sg.methods.base import Worker

RUN = "run"
"""The purpose for which the ranks meet before a job."""


class Executor:
    """Decides where and when tasks run. It knows nothing of the method, and cannot change the result."""

    name: str
    rank, ranks = 0, 1
    """This process, and how many share the stages."""
    replica, replicas = 0, 1
    """This process's pipeline, and how many there are. Each has a run of neighbouring ranks."""
    position = 0
    """This process's rank within its pipeline."""
    is_sharded = False
    """Set by the engine if a rank has no memory for the others' stages."""
    overlaps = True
    """Whether it may begin a batch before the last one has finished."""

    def prepare(self, costs: Sequence[float], settings: dict[str, Any]) -> None:
        """Called once, with each stage's cost and, as plain values, the settings that decide the result."""

    def attach(self, workers: Sequence[Worker]) -> None:
        """Called before the first job, and again after the engine has loaded a state."""

    def owners(self, stages: int) -> Sequence[int]:
        """Each stage's position."""
        return [0] * stages

    def rank_of(self, position: int, replica: int | None = None) -> int:
        return (self.replica if replica is None else replica) * self.ranks // self.replicas + position

    def all_gather(self, purpose: str, value: Any = None) -> list[Any]:
        """Waits for every rank, and returns each one's value."""
        return [value]

    def together(self) -> AbstractContextManager[None]:
        """Around what all ranks do at once. An error on one is raised on all."""
        return nullcontext()

    def recover(self) -> None:
        """Before a state is loaded, connect the ranks again if an error has parted them."""

    def serve(self, **services: Callable[..., Any]) -> None:
        """Lets `call` reach these functions on this rank."""
        self._services = getattr(self, "_services", {}) | services

    def call(self, rank: int, service: str, *arguments: Any) -> Any:
        return self._services[service](*arguments)

    def invalidate(self, mailbox: Messages) -> None:
        """Each rank has changed only its own stages, and has their messages in `mailbox`."""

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

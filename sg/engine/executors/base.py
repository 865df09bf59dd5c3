"""What the engine asks of an executor."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from sg.engine.job import Job

if TYPE_CHECKING:
    from sg.methods.base import Worker


class Executor:
    """Decides where and when tasks run. It knows nothing of the method, and cannot change the result."""

    name: str

    def attach(self, workers: Sequence["Worker"]) -> None:
        """Called before the first job, and again after the engine has loaded a state."""

    def run(self, job: Job) -> None:
        raise NotImplementedError

    def describe(self) -> dict[str, Any]:
        return {"name": self.name}

    def close(self) -> None:
        """Release whatever outlives a job."""

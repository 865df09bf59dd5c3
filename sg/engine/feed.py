"""Turns batches into ticks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from sg.engine.job import Tick
from sg.errors import UsageError
from sg.stages.schedule import BATCH, Schedule, Task
from sg.stages.stage import Stage


@dataclass
class Feed:
    """Ends cleanly when the data ends or fails, or when `stop` says so: no step is left half done."""

    batches: Iterator[Any]
    schedule: Schedule
    stages: Sequence[Stage]
    end: float
    stop: Callable[[], bool] | None
    admit: Callable[[int, Sequence[bool] | None], None]
    error: Exception | None = None

    def next_tick(self, able: Sequence[bool] | None) -> Tick | None:
        step = self.schedule.step
        if step >= self.end or (self.stop is not None and self.stop()):
            return None
        try:
            batch = next(self.batches)
            if not isinstance(batch, tuple | list) or len(batch) != 2:
                raise UsageError(f"A batch must be a pair (inputs, labels), not a {type(batch).__name__}.")
        except StopIteration:
            return None
        except Exception as error:
            self.error = error
            return None
        tasks = self.tasks_alone(able)
        readers = {task.op.stage for task in tasks if task.batch == step and BATCH in task.op.reads}
        # Copied, because a loader may refill its tensors while stages still need this batch.
        copies = {
            (BATCH, stage, step): self.stages[stage].moved(tuple(batch), copy=True) for stage in readers
        }
        return Tick(copies, tasks)

    def tasks_alone(self, able: Sequence[bool] | None = None) -> list[Task]:
        """The next tick without its batch, which another process may have read."""
        self.admit(self.schedule.step, able)
        return self.schedule.next_tick()

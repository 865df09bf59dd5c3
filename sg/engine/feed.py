"""Turns batches into ticks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from sg.engine.guard import Guard
from sg.errors import UsageError
from sg.stages.schedule import BATCH, Key, Schedule, Task
from sg.stages.stage import Stage
from sg.trees import map_tensors, tensors_in

Messages = dict[Key, Any]


class Tick(NamedTuple):
    """A new batch, addressed to the stages that read it, and the tasks that fall due with it."""

    messages: Messages
    tasks: list[Task]


def shares(batch: Any, count: int) -> list[Any]:
    """Equal parts of a batch, along the first axis. A tensor with one row, or none, goes to each."""
    lengths = {len(each) for each in tensors_in(batch) if each.ndim} - {1}
    if len(lengths) != 1 or (size := min(lengths)) % count:
        raise UsageError(
            f"{count} replicas each take an equal share of a batch, so its tensors need one length on their "
            f"first axis, a multiple of {count}. These have {sorted(lengths or [1])}."
        )

    def share(index: int, tensor: Tensor) -> Tensor:
        return tensor.chunk(count)[index] if tensor.shape[:1] == (size,) else tensor

    return [map_tensors(partial(share, index), batch) for index in range(count)]


@dataclass
class Feed:
    """Ends cleanly when the data ends or fails, or when `stop` says so: no step is left half done."""

    batches: Iterator[Any]
    schedule: Schedule
    stages: Sequence[Stage]
    end: float
    stop: Callable[[], bool] | None
    admit: Callable[[int, Sequence[bool] | None], None]
    lr_schedule: Callable[[int], float]
    rates: dict[int, float] = field(default_factory=dict)
    """The schedule's factor for each batch. It is called once a step, since it may also set something."""
    error: Exception | None = None
    replicas: int = 1

    def read_batch(self) -> tuple[Any, Any] | None:
        if self.error or self.schedule.step >= self.end or (self.stop is not None and self.stop()):
            return None
        try:
            batch = next(self.batches)
            if not isinstance(batch, tuple | list) or len(batch) != 2:
                raise UsageError(f"A batch must be a pair (inputs, labels), not a {type(batch).__name__}.")
            if self.replicas > 1:
                shares(batch, self.replicas)  # refused before its step begins
        except StopIteration:
            return None
        except Exception as error:
            self.error = error
            return None
        return batch[0], batch[1]

    def read_rate(self) -> None:
        try:
            self.rates[self.schedule.step] = self.lr_schedule(self.schedule.step)
        except Exception as error:
            self.fail(error)

    def fail(self, error: Exception) -> None:
        """No further batch begins, and `Engine.run` raises the first such error once the others are done."""
        self.error = self.error or error

    def read_both(self) -> tuple[Any, Any] | None:
        if (batch := self.read_batch()) is not None:
            self.read_rate()
        return batch

    def checked(
        self, guard: Guard, batch: tuple[Any, Any] | None, able: Sequence[bool] | None = None
    ) -> Tick | None:
        """The batch's tick, unless the model has changed in a way that the stages cannot follow."""
        try:
            guard.require_trainable()
        except UsageError as error:
            self.fail(error)
        return None if batch is None or self.error else self.tick(batch, able)

    def tick(self, batch: tuple[Any, Any] | None, able: Sequence[bool] | None = None) -> Tick:
        """Without the batch where another process has read it."""
        step = self.schedule.step
        self.admit(step, able)
        tasks = self.schedule.next_tick()
        readers = {task.op.stage for task in tasks if task.batch == step and BATCH in task.op.reads}
        # Copied, because a loader may refill its tensors while stages still need this batch.
        copies = {
            (BATCH, stage, step): self.stages[stage].moved(batch, copy=True) for stage in readers if batch
        }
        return Tick(copies, tasks)

"""One call of `Engine.run`, as an executor sees it."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from sg.engine.timeline import Timeline
from sg.errors import NonFiniteError, StageError
from sg.methods.base import Worker
from sg.stages.schedule import Key, Plan, Task

if TYPE_CHECKING:
    from sg.engine.feed import Feed

Messages = dict[Key, Any]
Metrics = dict[str, Tensor]
Compute = Callable[[Task, Sequence[Any]], tuple[Messages, Metrics]]
StepWatcher = Callable[[int, dict[str, list[float]]], None]


class Tick(NamedTuple):
    """A new batch, addressed to the stages that read it, and the tasks that fall due with it."""

    messages: Messages
    tasks: list[Task]


@dataclass
class Job:
    """An executor runs every task of every tick, and leaves the messages that nobody has read in `mailbox`.

    Tasks of one stage must keep their order, except those with `slack`. Nothing else is required.
    """

    workers: Sequence[Worker]
    mailbox: Messages
    next_tick: Callable[[Sequence[bool] | None], Tick | None]
    """None once the job is over. When stages run freely, it is told which of them can take a batch."""
    rate_at: Callable[[int], float]
    free_running: bool = False
    timeline: Timeline | None = None
    first_step: int = field(kw_only=True)
    plan_of: Callable[[int], Plan] = field(kw_only=True)
    """The whole plan of a batch whose tick has been taken."""
    feed: "Feed" = field(kw_only=True)
    on_step: StepWatcher | None = field(default=None, kw_only=True)
    reports: list[tuple[Task, str, Tensor | float]] = field(default_factory=list)

    def ticks(self) -> Iterator[Tick]:
        return iter(lambda: self.next_tick(None), None)

    def take(self, task: Task) -> list[Any]:
        return [self.mailbox.pop(key) for key in task.inputs]

    def perform(self, task: Task, inputs: Sequence[Any], compute: Compute | None = None) -> Messages:
        started = time.perf_counter()
        self.prepare(task)
        messages, metrics = (compute or self.compute)(task, inputs)
        self.record(task, metrics)
        if self.timeline is not None:
            self.timeline.add(task, started, time.perf_counter())
        return messages

    def prepare(self, task: Task) -> None:
        """The host's share of a task: all that depends on the batch's number, apart from random seeds."""
        if task.op.slack is None:
            factor = self.rate_at(task.batch)
            for part in self.workers[task.op.stage].stage.parts:
                part.learner.set_rate(factor)

    def compute(self, task: Task, inputs: Sequence[Any]) -> tuple[Messages, Metrics]:
        op = task.op
        worker = self.workers[op.stage]
        try:
            result = getattr(worker, op.name)(
                task.batch, *op.args, **dict(zip(op.reads, inputs, strict=True))
            )
            messages = {(kind, stage, task.batch): result[kind] for kind, stage in op.writes}
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise StageError(f"{worker.stage.name} failed at step {task.batch + 1}. {cause}") from error
        return messages, result.get("metrics", {})

    def record(self, task: Task, metrics: Metrics) -> None:
        """A number on the CPU is checked at once. One on a device waits, since reading it synchronises."""
        for name, value in metrics.items():
            # Unlike item, tolist keeps the GIL.
            read: Any = value.item if value.ndim else value.tolist
            self.reports.append((task, name, self.finite(task, name, read()) if value.is_cpu else value))

    def results(self) -> dict[str, list[float]]:
        """Each metric in batch order, once every task has finished."""
        reports = sorted(self.reports, key=lambda report: (report[0].batch, report[0].op.stage))
        on_device = [value for _, _, value in reports if isinstance(value, Tensor)]
        dtype = reduce(torch.promote_types, {value.dtype for value in on_device}, torch.float32)
        scalars = [value.to(on_device[0].device, dtype).reshape(()) for value in on_device]
        read = iter(torch.stack(scalars).tolist() if scalars else ())
        results: dict[str, list[float]] = defaultdict(list)
        for task, name, value in reports:
            results[name].append(self.finite(task, name, next(read) if isinstance(value, Tensor) else value))
        return dict(results)

    def require_finite_weights(self, stages: Iterable[int], step: int) -> None:
        """A last bad update shows in no metric yet, and must not reach a checkpoint."""
        for stage in (self.workers[index].stage for index in stages):
            sums = [each.detach().sum() for part in stage.parts for each in part.learner.parameters]
            if sums and not torch.stack(sums).isfinite().all():
                raise NonFiniteError(f"In {stage.name}, the weights became non-finite by step {step}.")

    def finite(self, task: Task, name: str, value: float) -> float:
        if not math.isfinite(value):
            stage = self.workers[task.op.stage].stage
            raise NonFiniteError(f"In {stage.name}, {name} became {value} at step {task.batch + 1}.")
        return value

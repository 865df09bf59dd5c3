"""One call of `Engine.run`, as an executor sees it."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from sg.engine.codecs import Compression
from sg.engine.feed import Feed
from sg.engine.feed import Messages as Messages
from sg.engine.feed import Tick as Tick
from sg.engine.guard import Guard
from sg.engine.overlap import Overlap
from sg.engine.timeline import Timeline
from sg.errors import NonFiniteError, StageError
from sg.methods.base import Worker
from sg.stages.schedule import Plan, Task

Metrics = dict[str, Tensor]
Compute = Callable[[Task, Sequence[Any]], tuple[Messages, Metrics]]
StepWatcher = Callable[[int, dict[str, list[float]]], None]


@dataclass
class Job:
    """An executor runs every task of every tick, and leaves the messages that nobody has read in `mailbox`.

    Tasks of one stage must keep their order, except those with `slack`. Nothing else is required.
    """

    workers: Sequence[Worker]
    mailbox: Messages
    feed: Feed
    guard: Guard
    overlap: Overlap
    """For an executor that begins a batch before the last one has finished."""
    plan_of: Callable[[int], Plan]
    """The whole plan of a batch whose tick has been taken."""
    first_step: int
    free_running: bool = False
    timeline: Timeline | None = None
    on_step: StepWatcher | None = None
    compression: Compression | None = None
    remote_stages: Container[int] = ()
    """Their messages stay encoded, for the executor to carry and then to decode."""
    reports: list[tuple[Task, str, Tensor | float]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.reported_step, self._reports_seen = self.first_step, 0
        parts = (part for worker in self.workers for part in worker.stage.parts)
        self._accumulates = any(part.learner.accumulator is not None for part in parts)
        self._by_tick: dict[int, list[tuple[Task, str, Tensor | float]]] = defaultdict(list)

    def next_tick(self, able: Sequence[bool] | None = None) -> Tick | None:
        """None once the job is over. Batches that overlap come from `overlap` instead.

        When stages run freely, `able` says which of them can take a batch.
        """
        batch = self.feed.read_both()
        self.guard.changes()
        return self.feed.checked(self.guard, batch, able)

    def report_steps(self, finished: int) -> None:
        """Call `on_step` for the steps up to `finished`, all of whose tasks have run."""
        if self.on_step is None:
            return
        new = self.reports[self._reports_seen :]
        self._reports_seen += len(new)
        for report in new:
            self._by_tick[report[0].batch + report[0].op.lag].append(report)
        while self.reported_step < finished:
            self.report_step(self._in_order(self._by_tick.pop(self.reported_step, [])))

    def report_step(self, metrics: dict[str, list[float]]) -> None:
        """An error in `on_step` ends the job cleanly, as one in the data does."""
        self.reported_step += 1
        try:
            if self.on_step is not None and self.feed.error is None:
                self.on_step(self.reported_step, metrics)
        except Exception as error:
            self.feed.error = error

    def take(self, task: Task) -> list[Any]:
        return list(map(self.mailbox.pop, task.inputs))

    def perform(self, task: Task, inputs: Sequence[Any], compute: Compute | None = None) -> Messages:
        started = time.perf_counter()
        self.prepare(task)
        messages, metrics = (compute or self.compute)(task, inputs)
        self.conclude(task)
        self.record(task, metrics)
        if self.timeline is not None:
            self.timeline.add(task, started, time.perf_counter())
        return messages

    def prepare(self, task: Task) -> None:
        """The host's share of a task: all that depends on the batch's number, apart from random seeds."""
        if task.op.slack is None:
            step = task.batch + task.op.lag * task.op.current_rate
            for part in self.workers[task.op.stage].stage.parts:
                part.learner.set_rate(
                    self.feed.rates[step] if part.lr_schedule is None else part.lr_schedule(step)
                )

    def conclude(self, task: Task) -> None:
        """The updates that fall due with a task. No graph holds them, since only some batches have them."""
        if self._accumulates and task.op.slack is None:
            try:
                for part in self.workers[task.op.stage].stage.parts:
                    part.learner.conclude()
            except Exception as error:
                raise self._failure(task, error) from error

    def _failure(self, task: Task, error: Exception) -> StageError:
        name = self.workers[task.op.stage].stage.name
        return StageError(f"{name} failed at step {task.batch + 1}. {type(error).__name__}: {error}")

    def compute(self, task: Task, inputs: Sequence[Any]) -> tuple[Messages, Metrics]:
        op = task.op
        worker = self.workers[op.stage]
        try:
            result = getattr(worker, op.name)(
                task.batch, *op.args, **dict(zip(op.reads, inputs, strict=True))
            )
            messages = {(kind, stage, task.batch): result[kind] for kind, stage in op.writes}
            if self.compression is not None:
                encoded = {
                    key: self.compression.encoded(op.stage, key, each) for key, each in messages.items()
                }
                messages = self.decoded(encoded)
        except Exception as error:
            raise self._failure(task, error) from error
        return messages, result.get("metrics", {})

    def decoded(self, messages: Messages) -> Messages:
        if self.compression is None:
            return messages
        decode = self.compression.decoded
        return {
            key: each if key[1] in self.remote_stages else decode(key, each) for key, each in messages.items()
        }

    def record(self, task: Task, metrics: Metrics) -> None:
        """A number on the CPU is checked at once. One on a device waits, since reading it synchronises."""
        for name, value in metrics.items():
            # Unlike item, tolist keeps the GIL.
            read: Any = value.item if value.ndim else value.tolist
            self.reports.append((task, name, self.finite(task, name, read()) if value.is_cpu else value))

    def results(self) -> dict[str, list[float]]:
        """Each metric in batch order, once every task has finished."""
        return self._in_order(self.reports)

    def _in_order(self, reports: Iterable[tuple[Task, str, Tensor | float]]) -> dict[str, list[float]]:
        reports = sorted(reports, key=lambda report: (report[0].batch, report[0].op.stage))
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

"""Decides how each batch runs: eagerly, eagerly while it is traced, or from a slot of graphs."""

import gc
import logging
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from sg.engine.executors.streams.buffers import empty_buffers
from sg.engine.executors.streams.capture import MetricLog, Report, Slot
from sg.engine.executors.streams.op_trace import OpTrace
from sg.engine.executors.streams.stage_streams import StageStreams
from sg.engine.guard import Guard
from sg.engine.job import Job, Messages
from sg.methods.base import Worker
from sg.partition.paused import PausedSubmodel
from sg.replay.forms import form
from sg.stages.schedule import Op, Plan, Task
from sg.trees import tensors_in

log = logging.getLogger(__name__)

# Each batch in flight holds its activations, and each slot group holds several batches.
MAX_LAG = 16
MAX_SLOT_GROUPS = 4
# A stage whose state changes so often, within so many steps, runs eagerly from then on.
_MAX_CHANGES, _STEPS_THAT_PAY = 3, 256
_TRACES = 2


@dataclass
class SlotGroup:
    """The slots for one plan and one form of batch."""

    plan: Plan
    traced: int = 0
    traces: list[dict[Op, OpTrace]] = field(default_factory=list)
    slots: list[Slot] = field(default_factory=list)
    free: list[Slot] = field(default_factory=list)
    logs: dict[Op, MetricLog] = field(default_factory=dict)


@dataclass(slots=True)
class InFlightBatch:
    """A batch that is traced or has a slot, until its last operation has been queued."""

    group: SlotGroup
    left: int
    slot: Slot | None = None
    traces: dict[Op, OpTrace] | None = None
    fell_back: set[int] = field(default_factory=set)
    """The stages that met a message their graph does not fit, and finish this batch eagerly."""


class Graphs:
    def __init__(self, streams: StageStreams, workers: Sequence[Worker]) -> None:
        self._streams, self._workers = streams, workers
        self.in_flight: dict[int, InFlightBatch] = {}
        self.captured: set[int] = set()
        self.eager_reasons: dict[int, str] = {}
        self.stale = False
        """Whether the graphs must go. They all go together, once the device is idle."""
        self.idle_reason = "no plan and batch shape has yet repeated for long enough"
        self._groups: dict[Hashable, SlotGroup] = {}
        self._has_graphs: set[int] = set()
        self._traced_at: list[int] = []
        """The guard's count of each stage's changes when the first trace began."""
        self._changed_at: dict[int, list[int]] = defaultdict(list)
        self._last_key: Hashable = None

    def fall_back(self, stage: int, reason: str) -> None:
        stages = {stage: reason}
        if isinstance(self._workers[stage].stage.submodel, PausedSubmodel):
            # A graph leaves no paused forward pass for an eager stage to resume.
            others = f"it is one forward pass with stage {stage}, which is eager"
            stages = dict.fromkeys(range(len(self._workers)), others) | stages
        if stage not in self.eager_reasons:
            log.warning("%s runs without CUDA graphs: %s.", self._workers[stage].stage.name, reason)
        self.eager_reasons = stages | self.eager_reasons
        self.captured -= stages.keys()
        self.stale |= not stages.keys().isdisjoint(self._has_graphs)

    def is_outdated(self, guard: Guard, stage: int) -> bool:
        """Whether something that the stage can read has changed since the first trace."""
        return bool(self._traced_at) and guard.changes_of[stage] != self._traced_at[stage]

    def verify(self, guard: Guard, batch: int) -> None:
        """Call this before each batch, after the guard's check."""
        for stage in range(len(self._workers)) if guard.changes_of != self._traced_at else ():
            if stage not in self.eager_reasons and self.is_outdated(guard, stage):
                self.stale = True
                recent = [each for each in self._changed_at[stage] if batch - each < _STEPS_THAT_PAY]
                self._changed_at[stage] = [*recent, batch]
                if len(self._changed_at[stage]) >= _MAX_CHANGES:
                    self.fall_back(stage, f"Python-side state keeps changing: {guard.last_change[stage]}")

    def drop(self) -> None:
        # Left to the garbage collector, an old graph could free scratch memory under a newer one.
        graphs = [graph for group in self._groups.values() for slot in group.slots for graph in slot.graphs]
        for graph in graphs:
            graph.release()
        self.in_flight, self._groups, self._has_graphs, self._traced_at = {}, {}, set(), []
        self._last_key, self.stale = None, False
        if graphs:
            # A pool goes back only when the cache is emptied, and after its last tensor has been freed.
            gc.collect()
            self._streams.cuda.empty_cache()

    def admit(self, job: Job, batch: int, plan: Plan, data: Messages) -> Slot | None:
        """Start a batch. The first of its kind is not traced, since it creates optimiser state."""
        key = plan, form(next(iter(data.values()), None))
        group = self._groups.get(key)
        if group is None and key == self._last_key and len(self._groups) < MAX_SLOT_GROUPS:
            if max(op.lag + (op.slack or 0) for op in plan) > MAX_LAG:
                self._stay_idle(f"graphs take a delay of at most {MAX_LAG}")
            elif any(tensor.requires_grad for tensor in tensors_in(data)):
                self._stay_idle("the batch requires a gradient")
            else:
                group = self._groups[key] = SlotGroup(plan)
        self._last_key = key
        if group is None or len(self.eager_reasons) == len(self._workers):
            return None
        if group.traced < _TRACES:
            group.traced += 1
            job.guard.complete()
            self._traced_at = self._traced_at or list(job.guard.changes_of)
            self.in_flight[batch] = InFlightBatch(group, len(plan), traces={})
        elif len(group.traces) == _TRACES:
            slot = group.free.pop() if group.free else self._capture(job, batch, group, data)
            if slot is not None:
                self.in_flight[batch] = InFlightBatch(group, len(plan), slot)
            return slot
        return None

    def finish(self, batch: int) -> InFlightBatch:
        tracked = self.in_flight.pop(batch)
        if tracked.traces is not None:
            tracked.group.traces.append(tracked.traces)
            for op, trace in tracked.traces.items():
                if trace != tracked.group.traces[0][op]:
                    self.fall_back(op.stage, f"its '{op.name}' does different work from batch to batch")
        return tracked

    def reports(self) -> Iterator[Report]:
        for group in self._groups.values():
            for metrics in group.logs.values():
                yield from metrics.read()

    def _stay_idle(self, reason: str) -> None:
        if reason != self.idle_reason:
            self.idle_reason = reason
            log.warning("The stages run without CUDA graphs: %s.", reason)

    def _capture(self, job: Job, batch: int, group: SlotGroup, data: Messages) -> Slot | None:
        streams, slot = self._streams, Slot()
        group.slots.append(slot)
        # A capture can neither use nor free what eager steps have left in the cache.
        streams.cuda.empty_cache()
        for (_, stage, _), message in data.items():
            if stage not in self.eager_reasons:
                slot.expect_batch(stage, empty_buffers(message, streams.devices[stage]))
        for op in sorted(group.plan, key=lambda op: op.lag):
            if op.stage in self.eager_reasons:
                continue
            trace = group.traces[-1][op]
            self._has_graphs.add(op.stage)
            try:
                if trace.metrics and op not in group.logs:
                    streams.cuda.use(streams.of[op.stage])
                    group.logs[op] = MetricLog(trace.metrics, streams.devices[op.stage])
                slot.capture(streams, job, Task(op, batch), trace, group.logs.get(op))
            except Exception as error:  # the same work has just run eagerly, so it can go on that way
                cause = str(error.__cause__ or error).partition("\n")[0]
                self.fall_back(op.stage, f"the capture failed: {cause}")
                break
            self.captured.add(op.stage)
        streams.use_callers()
        return None if self.stale else slot

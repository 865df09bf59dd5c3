"""Decides how each batch runs: eagerly, eagerly under watch, or from a slot of graphs."""

import gc
import logging
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from sg.engine.executors.forms import form
from sg.engine.executors.streams.buffers import blanks
from sg.engine.executors.streams.capture import MetricLog, Report, Slot
from sg.engine.executors.streams.fingerprints import PythonState
from sg.engine.executors.streams.lanes import Lanes
from sg.engine.executors.streams.rehearsal import Take
from sg.engine.job import Job, Messages
from sg.engine.schedule import Op, Plan, Task
from sg.trees import tensors_in

if TYPE_CHECKING:
    from sg.methods.base import Worker

log = logging.getLogger(__name__)

# Each batch in flight holds its activations, and each ring holds several batches.
MAX_LAG = 16
MAX_RINGS = 4
_MAX_CHANGES = 3
_TAKES = 2


@dataclass
class Ring:
    """The slots for one plan and one form of batch."""

    plan: Plan
    watched: int = 0
    takes: list[dict[Op, Take]] = field(default_factory=list)
    slots: list[Slot] = field(default_factory=list)
    free: list[Slot] = field(default_factory=list)
    logs: dict[Op, MetricLog] = field(default_factory=dict)


@dataclass(slots=True)
class Flight:
    """A batch that is watched or has a slot, until its last operation has been queued."""

    ring: Ring
    left: int
    slot: Slot | None = None
    takes: dict[Op, Take] | None = None
    strayed: set[int] = field(default_factory=set)
    """The stages that met a message their graph does not fit, and finish this batch eagerly."""


class Graphs:
    def __init__(self, lanes: Lanes, workers: Sequence["Worker"]) -> None:
        self._lanes, self._workers = lanes, workers
        self.flights: dict[int, Flight] = {}
        self.captured: set[int] = set()
        self.obstacles: dict[int, str] = {}
        self.stale = False
        """Whether the graphs must go. They all go together, once the device is idle."""
        self.suspect = False
        """Whether Python has run that could have changed what the graphs bake in."""
        self.idle_reason = "no plan and batch shape has yet repeated for long enough"
        self._rings: dict[Hashable, Ring] = {}
        self._baked: dict[int, PythonState] = {}
        self._changes: Counter[int] = Counter()
        self._last_key: Hashable = None

    def refuse(self, stage: int, reason: str) -> None:
        if stage not in self.obstacles:
            self.obstacles[stage] = reason
            log.warning("%s runs without CUDA graphs: %s.", self._workers[stage].stage.name, reason)
        self.captured.discard(stage)
        self.stale |= stage in self._baked

    def verify(self, states: Sequence[PythonState] | None = None) -> None:
        """Notice a changed attribute, a replaced weight or a new hook."""
        self.suspect = False
        for stage, baked in self._baked.items():
            state = states[stage] if states else PythonState(self._workers[stage])
            if changed := baked.difference(state):
                self.stale = True
                self._changes[stage] += 1
                if self._changes[stage] >= _MAX_CHANGES:
                    self.refuse(stage, f"Python-side state keeps changing: {changed}")

    def drop(self) -> None:
        # Left to the garbage collector, an old graph could free scratch memory under a newer one.
        graphs = [graph for ring in self._rings.values() for slot in ring.slots for graph in slot.graphs]
        for graph in graphs:
            graph.release()
        self.flights, self._rings, self._baked = {}, {}, {}
        self._last_key, self.stale = None, False
        if graphs:
            # A pool goes back only when the cache is emptied, and after its last tensor has been freed.
            gc.collect()
            self._lanes.cuda.empty_cache()

    def admit(self, job: Job, batch: int, plan: Plan, data: Messages) -> Slot | None:
        """Start a batch. The first of its kind runs unwatched, since it creates optimiser state."""
        key = plan, form(next(iter(data.values()), None))
        ring = self._rings.get(key)
        if ring is None and key == self._last_key and len(self._rings) < MAX_RINGS:
            if max(op.lag + (op.slack or 0) for op in plan) > MAX_LAG:
                self._stay_idle(f"graphs take a delay of at most {MAX_LAG}")
            elif any(tensor.requires_grad for tensor in tensors_in(data)):
                self._stay_idle("the batch requires a gradient")
            else:
                ring = self._rings[key] = Ring(plan)
        self._last_key = key
        if ring is None or len(self.obstacles) == len(self._workers):
            return None
        if ring.watched < _TAKES:
            ring.watched += 1
            self.flights[batch] = Flight(ring, len(plan), takes={})
        elif len(ring.takes) == _TAKES:
            slot = ring.free.pop() if ring.free else self._capture(job, batch, ring, data)
            if slot is not None:
                self.flights[batch] = Flight(ring, len(plan), slot)
            return slot
        return None

    def land(self, batch: int) -> Flight:
        flight = self.flights.pop(batch)
        if flight.takes is not None:
            flight.ring.takes.append(flight.takes)
            for op, take in flight.takes.items():
                if take.obstacle:
                    self.refuse(op.stage, take.obstacle)
                elif take != flight.ring.takes[0][op]:
                    self.refuse(op.stage, f"its '{op.name}' does different work from batch to batch")
        return flight

    def reports(self) -> Iterator[Report]:
        for ring in self._rings.values():
            for metrics in ring.logs.values():
                yield from metrics.read()

    def _stay_idle(self, reason: str) -> None:
        if reason != self.idle_reason:
            self.idle_reason = reason
            log.warning("The stages run without CUDA graphs: %s.", reason)

    def _capture(self, job: Job, batch: int, ring: Ring, data: Messages) -> Slot | None:
        lanes, slot = self._lanes, Slot()
        ring.slots.append(slot)
        # A capture can neither use nor free what eager steps have left in the cache.
        lanes.cuda.empty_cache()
        for (_, stage, _), message in data.items():
            if stage not in self.obstacles:
                slot.expect_batch(stage, blanks(message, lanes.devices[stage]))
        for op in sorted(ring.plan, key=lambda op: op.lag):
            if op.stage in self.obstacles:
                continue
            take = ring.takes[-1][op]
            if op.stage not in self._baked:
                self._baked[op.stage] = PythonState(self._workers[op.stage])
            try:
                if take.metrics and op not in ring.logs:
                    lanes.cuda.use(lanes.of[op.stage])
                    ring.logs[op] = MetricLog(take.metrics, lanes.devices[op.stage])
                slot.capture(lanes, job, Task(op, batch), take, ring.logs.get(op))
            except Exception as error:  # the same work has just run eagerly, so it can go on that way
                cause = str(error.__cause__ or error).partition("\n")[0]
                self.refuse(op.stage, f"the capture failed: {cause}")
                break
            self.captured.add(op.stage)
        lanes.leave()
        return None if self.stale else slot

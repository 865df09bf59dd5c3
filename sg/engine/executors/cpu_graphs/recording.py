"""The kernels of one real, eager batch, by operation, with the updates and seeds that lie between them."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from sg.engine.job import Job, Messages, Metrics
from sg.python_state import PythonState
from sg.python_state.calls import calls_unchecked, checked_calls
from sg.replay.forms import WatchedNumber, form
from sg.replay.watch import Call, HiddenReads, KernelWatch, Name, Unrecordable, draws, identity, storage
from sg.stages.part import Part
from sg.stages.recorder import RECORDER, Gradients, LearnersCall
from sg.stages.schedule import BATCH, Op, Plan, Task
from sg.trees import map_tensors, tensors_in

aten = torch.ops.aten
_READS = (aten._local_scalar_dense.default, aten.is_nonzero.default)
_EMPTY = torch.empty(0)


@dataclass
class Segment:
    """Kernels with no Python between them. `seeds` is the part and phase whose random numbers they draw."""

    calls: list[Call] = field(default_factory=list)
    seeds: tuple[Part, str] | None = None


class Update(NamedTuple):
    function: LearnersCall
    given: list[Name | None]
    made: list[Name | None]


@dataclass
class OpRecord:
    """One operation. Two records are equal if one graph could have done both."""

    pieces: list[Segment | Update] = field(default_factory=lambda: [Segment()])
    arrivals: list[set[Name]] = field(default_factory=list)
    """For each message that it reads, the tensors that its writer knew."""
    batch: list[Name] = field(default_factory=list)
    late: dict[tuple[str, int], list[Name]] = field(default_factory=dict)
    """The tensors of each message for an operation with a lag, which always runs eagerly."""
    shells: dict[tuple[str, int], Any] = field(default_factory=dict, compare=False)
    """Those messages, with empty tensors."""
    forms: list[Hashable] = field(default_factory=list)
    metrics: dict[str, Name] = field(default_factory=dict)
    conditions: dict[Name, bool] = field(default_factory=dict)
    """What Python found in the tensors that it branched on. They follow from the batch alone."""


@dataclass
class FromBatch:
    """The calls whose results follow from the batch alone, and so can be made before a step begins."""

    calls: list[Call] = field(default_factory=list)
    given: set[StorageWeakRef] = field(default_factory=set)
    storages: set[StorageWeakRef] = field(default_factory=set)

    def add_batch(self, tensors: Sequence[Tensor]) -> None:
        self.given.update(map(storage, tensors))
        self.storages.update(map(storage, tensors))

    def holds(self, tensor: Tensor) -> bool:
        return storage(tensor) in self.storages

    def add(self, call: Call, given: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        used = set(map(storage, given))
        writes = call.kernel._schema.is_mutable
        # A write to the batch would be made twice.
        if used <= self.storages and not draws(call.kernel) and not (writes and used & self.given):
            self.calls.append(call)
            self.storages.update(map(storage, results))
        elif writes:
            self.storages -= used


class Recording:
    """The operations of one batch that have no lag. They may run in several threads."""

    def __init__(self, plan: Plan, state: PythonState) -> None:
        self.plan, self.records = plan, dict[Op, OpRecord]()
        self.held = {Name(f"held {index}"): each for index, each in enumerate(state.tensors)}
        self.obstacle: str | None = None
        self.from_batch = FromBatch()
        self._state, self._held_names = state, {identity(each): name for name, each in self.held.items()}
        self._unfinished = {op for op in plan if not op.lag}
        self._late = {(kind, op.stage) for op in plan if op.lag for kind in op.reads}
        self._known: dict[tuple[str, int], dict[Hashable, Name]] = {}

    @property
    def complete(self) -> bool:
        return not self._unfinished

    @property
    def conditions(self) -> dict[Name, bool]:
        return {name: value for record in self.records.values() for name, value in record.conditions.items()}

    def compute(self, job: Job, task: Task, inputs: Sequence[Any]) -> tuple[Messages, Metrics]:
        op = task.op
        watch = _OpWatch(self.plan.index(op), WatchedNumber(task.batch), self._held_names, self.from_batch)
        with watch.noting():
            for kind, message in zip(op.reads, inputs, strict=True):
                known = self._known.pop((kind, op.stage), {})
                watch.names |= known
                watch.record.arrivals.append(set(known.values()))
                if kind == BATCH:
                    watch.record.batch = [watch.assign_id(each) for each in tensors_in(message)]
                    self.from_batch.add_batch(tensors_in(message))
        token = RECORDER.set(watch)
        try:
            with checked_calls(self._state, watch.refuse), HiddenReads(watch), watch:
                messages, metrics = job.compute(Task(op, watch.number), inputs)
        finally:
            RECORDER.reset(token)
        with watch.noting():
            for channel, message in zip(op.writes, messages.values(), strict=True):
                if channel not in self._late:
                    self._known[channel] = watch.names
                elif any(each.requires_grad for each in tensors_in(message)):
                    raise Unrecordable("a message for a later step holds a part of autograd's graph")
                else:
                    watch.record.late[channel] = watch.named(tensors_in(message))
                    watch.record.shells[channel] = map_tensors(lambda _: _EMPTY, message)
                    watch.record.forms.append(form(message))
            watch.record.metrics = watch.named(metrics)
            if watch.number.used:
                raise Unrecordable(f"its '{op.name}' depends on the batch's number")
        if watch.obstacle:
            self.obstacle = self.obstacle or f"in {job.workers[op.stage].stage.name}, {watch.obstacle}"
        self.records[op] = watch.record
        self._unfinished.discard(op)
        # The caller may put back what a step changes before the guard looks. The guard updates this snapshot
        # only while no recorded operation runs, and a change that it takes up drops all recordings.
        if self.complete and not self._state.unchanged():
            self.obstacle = self.obstacle or "Python-side state changes during a step"
        return dict(zip(task.outputs, messages.values(), strict=True)), metrics


class _OpWatch(KernelWatch):
    def __init__(
        self, index: int, number: WatchedNumber, held: dict[Hashable, Name], from_batch: FromBatch
    ) -> None:
        super().__init__(index, held)
        self.number, self.record, self._from_batch = number, OpRecord(), from_batch
        self._scope: tuple[Part, str, object] | None = None
        self._generator = torch.empty(0)

    def updating(self, function: LearnersCall, tensors: Gradients) -> Gradients:
        self.paused = True
        with calls_unchecked():  # an update stays in Python
            results = function(tensors)
        with self.noting():
            if self._scope is not None:
                raise Unrecordable("an update runs inside a forward pass")
            given = self.named(list(tensors))
            made = map_tensors(self.assign_id, list(results))
            self.record.pieces += [Update(function, given, made), Segment()]
        self.paused = False
        return results

    @contextmanager
    def seeded(self, part: Part, phase: str, batch: object) -> Iterator[None]:
        if self._scope is not None:
            self.refuse("one seeded call runs inside another")
        self._scope, self._generator = (part, phase, batch), torch.get_rng_state()
        self.record.pieces.append(Segment())
        yield
        self._scope = None
        self.record.pieces.append(Segment())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (
            func in _READS
            and not (self.obstacle or self.paused)
            and args[0].dtype == torch.bool
            and args[0].layout == torch.strided
            and self._from_batch.holds(args[0])
        ):
            return self._condition(func, args[0])
        return super().__torch_dispatch__(func, types, args, kwargs)

    def admit_draw(self, kernel: Any) -> None:
        if self._scope is None or self._scope[2] is not self.number:
            raise Unrecordable(f"it draws random numbers that are not seeded by the batch ({kernel})")
        if not torch.equal(self._generator, torch.get_rng_state()):
            raise Unrecordable("it sets the random generator, as activation checkpointing does")
        self._segment.seeds = self._scope[:2]

    def keep(self, call: Call, given: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        if draws(call.kernel):
            self._generator = torch.get_rng_state()
        self._segment.calls.append(call)
        self._from_batch.add(call, given, results)

    def _condition(self, read: Any, tensor: Tensor) -> bool:
        value = read(tensor)
        with self.noting():
            # A copy, since the tensor may be written later.
            copy = tensor.clone()
            call = Call(aten.clone.default, [self._name(tensor), None], [self.assign_id(copy)])
            self._from_batch.calls.append(call)
            self.record.conditions[call.results[0]] = value
        return value

    @property
    def _segment(self) -> Segment:
        assert isinstance(self.record.pieces[-1], Segment)
        return self.record.pieces[-1]

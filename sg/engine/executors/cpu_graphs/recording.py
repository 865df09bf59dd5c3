"""Notes the kernels that one real, eager batch runs, and which tensor goes where."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from sg import torch_internals
from sg.engine.executors.forms import WatchedNumber, form
from sg.engine.job import Job, Messages, Metrics
from sg.python_state import PythonState
from sg.python_state.calls import calls_unchecked, checked_calls
from sg.python_state.reach import is_ordinary
from sg.python_state.source import HIDDEN_READS
from sg.stages.part import Part
from sg.stages.recorder import RECORDER, Gradients, LearnersCall
from sg.stages.schedule import BATCH, Op, Plan, Task
from sg.torch_internals import TorchDispatchMode
from sg.trees import map_tensors, tensors_in

aten = torch.ops.aten
_INDEXING = (aten.index.Tensor, aten.index_put.default, aten.index_put_.default)
_AS_VIEWS = {
    aten.t_.default: aten.t.default,
    aten.transpose_.default: aten.transpose.int,
    aten.squeeze_.dim: aten.squeeze.dim,
    aten.unsqueeze_.default: aten.unsqueeze.default,
    aten.detach_.default: aten.detach.default,
}
_WITH_A_NUMBER = {
    overload: operator.Tensor
    for operator in (aten.mul, aten.mul_, aten.div, aten.div_, aten.add, aten.sub)
    for overload in (operator.Tensor, operator.Scalar)
}
_READS = (aten._local_scalar_dense.default, aten.is_nonzero.default)
_EMPTY = torch.empty(0)
_MAX_CALLS = 50_000


class Unrecordable(Exception):
    """The message completes "The steps run eagerly because"."""


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


class Name(str):
    """Stands for a tensor."""


@dataclass(frozen=True)
class Constant:
    """A number that a kernel would make into a tensor of this type in each call."""

    value: float
    dtype: torch.dtype


class Call(NamedTuple):
    kernel: Any
    arguments: list[Any]
    """One for each in the kernel's schema."""
    results: list[Any]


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
        self.given.update(map(_storage, tensors))
        self.storages.update(map(_storage, tensors))

    def holds(self, tensor: Tensor) -> bool:
        return _storage(tensor) in self.storages

    def add(self, call: Call, given: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        used = set(map(_storage, given))
        writes = call.kernel._schema.is_mutable
        # A write to the batch would be made twice.
        if used <= self.storages and not _draws(call.kernel) and not (writes and used & self.given):
            self.calls.append(call)
            self.storages.update(map(_storage, results))
        elif writes:
            self.storages -= used


class Recording:
    """The operations of one batch that have no lag. They may run in several threads."""

    def __init__(self, plan: Plan, state: PythonState) -> None:
        self.plan, self.records = plan, dict[Op, OpRecord]()
        self.held = {Name(f"held {index}"): each for index, each in enumerate(state.tensors)}
        self.obstacle: str | None = None
        self.from_batch = FromBatch()
        self._state, self._held_names = state, {_identity(each): name for name, each in self.held.items()}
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
        watch = _Watch(self.plan.index(op), WatchedNumber(task.batch), self._held_names, self.from_batch)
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
            with checked_calls(self._state, watch.refuse), _HiddenReads(watch), watch:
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


def _identity(tensor: Tensor) -> Hashable:
    """Equal for tensors that are the same memory. The weak reference keeps its address from being reused."""
    if not (is_ordinary(tensor) and tensor.is_cpu) or torch_internals.is_zero_tensor(tensor):
        raise Unrecordable("a tensor is sparse, complex or of a subclass")
    return _storage(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _storage(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


class _Watch(TorchDispatchMode):
    def __init__(
        self, index: int, number: WatchedNumber, held: dict[Hashable, Name], from_batch: FromBatch
    ) -> None:
        super().__init__()
        self._held, self._from_batch = held, from_batch
        self.number, self.record = number, OpRecord()
        self.names: dict[Hashable, Name] = {}
        self.obstacle: str | None = None
        self.paused = False
        self._index, self._count = index, 0
        self._scope: tuple[Part, str, object] | None = None
        self._generator = torch.empty(0)

    @contextmanager
    def noting(self) -> Iterator[None]:
        """What cannot be recorded still runs."""
        try:
            yield
        except Exception as error:
            self.refuse(first_line(error))

    def refuse(self, reason: str) -> None:
        self.obstacle = self.obstacle or reason

    def assign_id(self, tensor: Tensor) -> Name:
        self._count += 1
        name = self.names[_identity(tensor)] = Name(f"{self._index}.{self._count}")
        return name

    def named(self, value: Any) -> Any:
        return map_tensors(self._name, value)

    def _name(self, tensor: Tensor) -> Name:
        identity = _identity(tensor)
        if name := self.names.get(identity) or self._held.get(identity):
            return name
        raise Unrecordable("a tensor comes from outside the stage")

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
        kwargs = kwargs or {}
        if self.obstacle or self.paused or func.namespace == "profiler" or func is aten.promote_types.default:
            return func(*args, **kwargs)
        if (
            func in _READS
            and args[0].dtype == torch.bool
            and args[0].layout == torch.strided
            and self._from_batch.holds(args[0])
        ):
            return self._condition(func, args[0])
        with self.noting():
            kernel, arguments = self._admitted(func, args, kwargs)
        result = func(*args, **kwargs)
        if not self.obstacle:
            given = [] if func is aten.lift_fresh.default else tensors_in((args, kwargs))
            with self.noting():
                self._add(kernel, arguments, given, result)
        return result

    def _condition(self, read: Any, tensor: Tensor) -> bool:
        value = read(tensor)
        with self.noting():
            # A copy, since the tensor may be written later.
            copy = tensor.clone()
            call = Call(aten.clone.default, [self._name(tensor), None], [self.assign_id(copy)])
            self._from_batch.calls.append(call)
            self.record.conditions[call.results[0]] = value
        return value

    def _admitted(self, func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, list[Any]]:
        """The kernel to replay, and its arguments."""
        if func is aten.lift_fresh.default and not args[0].ndim:
            func, args, kwargs = aten.scalar_tensor.default, (args[0].item(),), {"dtype": args[0].dtype}
        elif func is aten.lift_fresh.default and not args[0].numel():
            func, args, kwargs = aten.zeros.default, (list(args[0].shape),), {"dtype": args[0].dtype}
        elif func in _AS_VIEWS:
            # One name may stand for several tensors, so none may change its shape.
            func = _AS_VIEWS[func]
        if reason := _obstacle(func, args, kwargs):
            raise Unrecordable(f"{reason} ({func})")
        if _draws(func):
            if self._scope is None or self._scope[2] is not self.number:
                raise Unrecordable(f"it draws random numbers that are not seeded by the batch ({func})")
            if not torch.equal(self._generator, torch.get_rng_state()):
                raise Unrecordable("it sets the random generator, as activation checkpointing does")
            self._segment.seeds = self._scope[:2]
        rest = func._schema.arguments[len(args) :]
        return func, self.named([*args, *(kwargs.get(each.name, each.default_value) for each in rest)])

    def _add(self, kernel: Any, arguments: list[Any], given: list[Tensor], result: Any) -> None:
        if kernel._schema.name in ("aten::detach", "aten::alias"):
            return
        if kernel.is_view and isinstance(result, Tensor) and _identity(result) in self.names:
            return  # such as a transpose of a transpose
        if kernel in _WITH_A_NUMBER and _takes_a_number(arguments, given, result):
            kernel, arguments = _WITH_A_NUMBER[kernel], [*arguments]
            arguments[1] = Constant(arguments[1], result.dtype)
        if _draws(kernel):
            self._generator = torch.get_rng_state()
        if self._count > _MAX_CALLS:
            raise Unrecordable(f"an operation makes more than {_MAX_CALLS:,} tensors")
        returns = len(kernel._schema.returns)
        results = [] if not returns else [result] if returns == 1 else list(result)
        self._segment.calls.append(Call(kernel, arguments, map_tensors(self.assign_id, results)))
        self._from_batch.add(self._segment.calls[-1], given, tensors_in(results))

    @property
    def _segment(self) -> Segment:
        assert isinstance(self.record.pieces[-1], Segment)
        return self.record.pieces[-1]


def _takes_a_number(arguments: Sequence[Any], given: Sequence[Tensor], result: Tensor) -> bool:
    """Half-precision kernels keep more of the number's digits than a tensor of their type would."""
    return (
        isinstance(arguments[0], Name)
        and type(arguments[1]) in (int, float)
        and given[0].dtype == result.dtype
        and result.dtype in (torch.float32, torch.float64)
    )


def _draws(kernel: Any) -> bool:
    # Attention has the tag, though on a CPU it takes no dropout.
    return torch.Tag.nondeterministic_seeded in kernel.tags and "flash_attention" not in kernel.name()


def _obstacle(func: Any, args: Any, kwargs: dict[str, Any]) -> str | None:
    if func.namespace not in ("aten", "mkldnn"):
        return "it runs an operator from outside PyTorch"
    if any("Tensor" not in str(each.type) for each in func._schema.returns):
        return "it reads a tensor's value in Python"
    if func in _INDEXING:
        masked = any(each.dtype in (torch.bool, torch.uint8) for each in tensors_in(args[1]))
        return "it indexes with a mask" if masked else None
    if torch.Tag.dynamic_output_shape in func.tags or torch.Tag.inplace_view in func.tags:
        return "a shape may depend on the data"
    if func is aten.lift_fresh.default:
        return "it makes a tensor from Python's values"
    return "it draws from a generator of its own" if kwargs.get("generator") is not None else None


class _HiddenReads(TorchFunctionMode):
    def __init__(self, watch: _Watch) -> None:
        super().__init__()
        self._watch = watch

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if not (self._watch.paused or self._watch.obstacle):
            if name in HIDDEN_READS:
                self._watch.obstacle = f"it reads a tensor's values in Python ({name})"
            elif name == "__set__" and func.__self__.__name__ == "data":
                self._watch.obstacle = "it assigns to a tensor's data"
        return func(*args, **(kwargs or {}))

"""Follows the tensors that a forward pass holds, so that all which are alive at a cut can be carried over it.

The model's variables keep the tensors that an earlier stage made, and autograd would follow those back. So
each call of PyTorch gets a stand-in for such a tensor: a copy of a leaf at which this stage's graph begins.
"""

import sys
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from sg import torch_internals
from sg.errors import UsageError
from sg.partition.replay import Replay
from sg.partition.tensor_calls import METADATA, RUN, Call, Number, description
from sg.python_state.reach import is_ordinary
from sg.saved import saving_is_intercepted
from sg.trees import tensors_in

_DIFFERENTIATING = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
NOT_SENT = (
    "The model uses a tensor from an earlier stage that it did not use for the example, so it was neither "
    "stored nor sent to this rank. Give an example that uses it, or cut elsewhere."
)
_ALIASED = (
    "After a cut, the model overwrites a tensor from before it and also uses a view of that tensor. "
    "Make that operation out of place, or cut elsewhere."
)
_RECOMPUTED = (
    "After a cut, the model overwrites a tensor from before it and then uses it inside activation "
    "checkpointing. Make that operation out of place, or cut elsewhere."
)
_KEPT = (
    "The model uses a tensor that it kept from an earlier batch, and that it overwrote after a cut in that "
    "batch. Make that operation out of place, or keep a clone."
)
_HOOKED_LATE = (
    "After a cut, the model puts a hook on a tensor that skipped it, and the hook would see only a part of "
    "that tensor's gradient. Register it before the cut."
)


@dataclass(eq=False, slots=True)
class Carried:
    """A tensor that was alive at a cut."""

    key: str
    """The same in each batch, for as long as the model does the same."""
    numbers: list[Number] = field(default_factory=list)
    """Which results in the log are this tensor."""
    memory: str = ""
    """The same for tensors that are views of one another in a plain loop."""
    unavailable: str = NOT_SENT
    """Why it has no value."""
    handles: list[Tensor] = field(default_factory=list)
    """The objects by which the model knows it, oldest first."""
    outdated: int = 0
    """How many of them lack what was written to a stand-in."""
    value: Tensor | None = None
    """What it is in this stage: a leaf, if it is differentiable."""
    stand_in: Tensor | None = None
    differentiable: bool = False

    @property
    def is_overwritten(self) -> bool:
        return self.stand_in is not None and self.stand_in._version > 0


class Carrier(TorchFunctionMode):
    """Sees every call of PyTorch in one forward pass."""

    def __init__(self, outdated: set[StorageWeakRef] | None = None) -> None:
        """`outdated` gathers, over all passes, the memory that lacks what was written to its stand-in."""
        super().__init__()
        self._outdated = outdated
        self.log: list[Call] = []
        self.carried: dict[str, Carried] = {}
        self.read: set[str] = set()
        """The keys of the carried tensors that this stage has used."""
        self.inside_call = False
        self.before_call: Callable[[Any], None] | None = None
        """Is given the arguments of each call."""
        self._inputs: list[tuple[Tensor, Number]] = []
        self._new: list[tuple[weakref.ref[Tensor], Number]] = []
        self._by_handle: dict[int, Carried] = {}
        self._replaced: dict[int, Carried] = {}
        self._replay: Replay | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling() or self.inside_call or func in METADATA:
            return func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if name == "_set_grad_enabled":  # also called by an abandoned pass that unwinds, at any time
            return func(*args, **(kwargs or {}))
        if self.before_call is not None:
            self.before_call(args)
        caller = sys._getframe(1)
        site, self.inside_call = caller.f_lineno - caller.f_code.co_firstlineno, True
        try:
            if self._replay is not None:
                result, position = self._replay.answer(name, site, func, args, kwargs or {})
                if position is not None:
                    self._track(tensors_in(result), position)
                return result
            if self._replaced:
                if func in _DIFFERENTIATING:
                    self._refuse_differentiating(tensors_in((args, kwargs)))
                if func is Tensor.register_hook and id(args[0]) in self._replaced:
                    raise UsageError(_HOOKED_LATE)
                args = self.with_stand_ins(args)
                kwargs = kwargs and dict(zip(kwargs, self.with_stand_ins(kwargs.values()), strict=True))
            if self._outdated and not self._outdated.isdisjoint(_memories(tensors_in((args, kwargs)))):
                raise UsageError(_KEPT)
            result = func(*args, **kwargs) if kwargs else func(*args)
            tensors = (result,) if type(result) is Tensor else tensors_in(result)
            optional = not (tensors and any(each.requires_grad for each in tensors))
            self._track(tensors, len(self.log))
            self.log.append(Call(name, site, description(result, args), optional))
            return result
        finally:
            self.inside_call = False

    @contextmanager
    def unobserved(self) -> Iterator[None]:
        before, self.inside_call = self.inside_call, True
        try:
            yield
        finally:
            self.inside_call = before

    def note(self, name: str, tensors: Sequence[Tensor]) -> int:
        """Log tensors that may have come from no call of PyTorch. A replay must note them too."""
        if self._replay is None:
            position = len(self.log)
            self.log.append(Call(name, 0, RUN, optional=False))
        else:
            position = self._replay.take(name)
        self._track(tensors, position)
        return position

    def note_inputs(self, tensors: Sequence[Tensor]) -> None:
        """Every message has the inputs anyway, so one is carried only once it is overwritten or viewed."""
        position = self.note("input", ())
        self._inputs = [(tensor, (position, index)) for index, tensor in enumerate(tensors)]

    def stand_in(self, tensor: Tensor) -> Tensor:
        carried = self._replaced.get(id(tensor))
        if carried is None:
            return tensor
        if carried.stand_in is None:
            if carried.value is None:
                raise UsageError(carried.unavailable)
            self.read.add(carried.key)
            if isinstance(tensor, nn.Parameter):
                return carried.value
            # A copy, since the model may overwrite it.
            with torch.enable_grad():
                carried.stand_in = carried.value.clone()
            carried.handles.append(carried.stand_in)
            self._by_handle[id(carried.stand_in)] = carried
        outdated = carried.is_overwritten or any(
            tensor is each for each in carried.handles[: carried.outdated]
        )
        # The recomputation comes after the pass, and so gets no stand-in.
        if outdated and saving_is_intercepted():
            raise UsageError(_RECOMPUTED)
        return carried.stand_in

    def with_stand_ins(self, values: Iterable[Any]) -> list[Any]:
        replaced, found = self._replaced, []
        for value in values:
            kind = type(value)
            if id(value) in replaced:
                value = self.stand_in(value)
            elif kind is tuple or kind is list:
                value = kind(self.with_stand_ins(value))
            elif kind is dict:
                value = dict(zip(value, self.with_stand_ins(value.values()), strict=True))
            elif isinstance(value, tuple) and hasattr(value, "_make"):
                value = value._make(self.with_stand_ins(value))
            found.append(value)
        return found

    def is_replaced(self, tensor: Tensor) -> bool:
        return id(tensor) in self._replaced

    def has_value(self, tensor: Tensor) -> bool:
        return id(tensor) not in self._replaced or self._replaced[id(tensor)].value is not None

    def find(self, tensor: Tensor) -> Carried | None:
        return self._by_handle.get(id(tensor))

    def end_stage(self, stage: int, keeps: Callable[[Carried], bool]) -> None:
        """Make `carried` what the model still holds, each with its latest value. `keeps` may add to that."""
        self.require_no_lost_write()
        memories = {
            _storage(handle): each.memory for each in self.carried.values() for handle in each.handles
        }
        new = self._new_tensors()
        self.carried = {key: each for key, each in self.carried.items() if _update(each) or keeps(each)}
        ranks: Counter[str] = Counter()
        for carried in new:
            value = carried.value = carried.handles[0]
            carried.differentiable = value.requires_grad
            kind = f"{stage}/{self.log[carried.numbers[0][0]].name}/{value.ndim}/{int(value.requires_grad)}"
            carried.key = f"{kind}/{ranks[kind]}"
            carried.memory = memories.setdefault(_storage(value), carried.key)
            self.carried[carried.key] = carried
            ranks[kind] += 1
        self._index()

    def begin_stage(self, values: Mapping[str, Tensor], replayed: bool = False) -> None:
        """`values` has a leaf for each differentiable tensor."""
        self._index()
        self.read = set()
        for key, carried in self.carried.items():
            value = carried.value = values.get(key)
            carried.differentiable = value is not None and value.requires_grad
        # Views that are no longer joined all get stand-ins, which show what is read and written.
        views = Counter(each.memory for each in self.carried.values())
        parted = {each.memory for each in self.carried.values() if replayed or each.differentiable}
        for carried in self.carried.values():
            value, is_parted = carried.value, carried.memory in parted and views[carried.memory] > 1
            for handle in carried.handles:
                if value is None or carried.differentiable or is_parted or not same_memory(handle, value):
                    self._replaced[id(handle)] = carried

    def require_no_lost_write(self) -> None:
        """Stand-ins are copies, so one that is overwritten no longer agrees with views of its tensor."""
        for written in [each for each in self.carried.values() if each.is_overwritten]:
            if self._outdated is not None:
                self._outdated -= {each for each in self._outdated if each.expired()}
                self._outdated.update(_memories(written.handles[:-1]))
            for other in self.carried.values():
                if other is not written and other.memory == written.memory:
                    if other.stand_in is not None:
                        raise UsageError(_ALIASED)
                    other.value, other.unavailable = None, _ALIASED

    def start_replay(self, replay: Replay) -> None:
        self._replay = replay

    def end_replay(self, carried: Iterable[Carried]) -> None:
        """What the model holds now are the handles of the tensors that were `carried` to this cut."""
        assert self._replay is not None
        replay, self._replay = self._replay, None
        self.log, self.carried = replay.log, {each.key: each for each in carried}
        held = [*self._inputs, *((reference(), number) for reference, number in self._new)]
        missing = Carried("missing")
        found = {id(each): missing for each, _ in held if each is not None and replay.answers.get(each)}
        found |= {id(each): self.carried[replay.key_of[at]] for each, at in held if at in replay.key_of}
        for identity, tensor in {id(each): each for each, _ in held}.items():
            if tensor is not None and identity in found and not isinstance(tensor, nn.Parameter):
                found[identity].handles.append(tensor)
        self._new, self.carried[missing.key] = [], missing

    def _track(self, tensors: Iterable[Tensor], position: int) -> None:
        for index, tensor in enumerate(tensors):
            self._new.append((weakref.ref(tensor), (position, index)))

    def _new_tensors(self) -> list[Carried]:
        """Those that this stage made and the model still holds. Older ones get their further numbers."""
        new: dict[int, Carried] = {}

        def add(tensor: Tensor | None, number: Number) -> None:
            if tensor is not None and not isinstance(tensor, nn.Parameter):
                carried = self.find(tensor) or new.setdefault(id(tensor), Carried("", handles=[tensor]))
                carried.numbers.append(number)

        for reference, number in self._new:
            add(reference(), number)
        self._new = []
        new = {key: each for key, each in new.items() if torch_internals.is_held_by_python(each.handles, 0)}
        viewed = {_storage(each.handles[0]) for each in new.values()}
        for tensor, number in self._inputs:
            if self.find(tensor) is None and (tensor._version or _storage(tensor) in viewed):
                add(tensor, number)
        return list(new.values())

    def _index(self) -> None:
        self._by_handle = {id(handle): each for each in self.carried.values() for handle in each.handles}
        self._replaced = {}

    def _refuse_differentiating(self, tensors: Iterable[Tensor]) -> None:
        if any(id(tensor) in self._replaced and tensor.requires_grad for tensor in tensors):
            raise UsageError(
                "The model or the loss differentiates with respect to a tensor from before a cut, which no "
                "stage can do alone. Cut elsewhere."
            )


def _update(carried: Carried) -> bool:
    """Take the stand-in as the value, and forget the handles that the model has let go of."""
    count = len(carried.handles)
    outdated = count - 1 if carried.is_overwritten else carried.outdated
    used, carried.stand_in = carried.stand_in is not None, None
    held = [torch_internals.is_held_by_python(carried.handles, index) for index in range(count)]
    if used:
        carried.value = carried.handles[-1]
    elif carried.value is not None and not carried.differentiable:
        # It may have been overwritten with something that is.
        carried.value = next((each for each in carried.handles if each.grad_fn is not None), carried.value)
    carried.differentiable = carried.value is not None and carried.value.requires_grad
    carried.handles = [handle for handle, is_held in zip(carried.handles, held, strict=True) if is_held]
    carried.outdated = sum(held[:outdated])
    return any(held) and not isinstance(carried.handles[0], nn.Parameter)


def same_memory(first: Tensor, second: Tensor) -> bool:
    return first.layout is not torch.strided or _storage(first) == _storage(second)


def _memories(tensors: Iterable[Tensor]) -> Iterator[StorageWeakRef]:
    return (StorageWeakRef(each.untyped_storage()) for each in tensors if is_ordinary(each))


def _storage(tensor: Tensor) -> Hashable:
    if tensor.layout is not torch.strided or not tensor.numel():
        return id(tensor)
    return tensor.device, tensor.untyped_storage().data_ptr()

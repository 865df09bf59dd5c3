"""Follows the tensors that a forward pass holds, so that all which are alive at a cut can be carried over it.

The model's variables keep the tensors that an earlier stage made, and autograd would follow those back. So
each call of PyTorch gets a stand-in for such a tensor: a copy of a leaf at which this stage's graph begins.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sg import torch_internals
from sg.errors import UsageError
from sg.partition.tensor_calls import METADATA, RUN, SAME, Replay, description, rebuilt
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


@dataclass(eq=False, slots=True)
class Carried:
    """A tensor that was alive at a cut."""

    key: str
    """The same in each batch, for as long as the model does the same."""
    numbers: list[int] = field(default_factory=list)
    """Which results in the log are this tensor."""
    handles: list[Tensor] = field(default_factory=list)
    """The objects by which the model knows it."""
    value: Tensor | None = None
    """What it is in this stage: a leaf, if it is differentiable."""
    stand_in: Tensor | None = None
    differentiable: bool = False
    unavailable: str = NOT_SENT
    """Why it has no value."""


class Carrier(TorchFunctionMode):
    """Sees every call of PyTorch in one forward pass."""

    def __init__(self) -> None:
        super().__init__()
        self.log: list[tuple[str, Any]] = []
        self.count = 0
        """How many tensors the calls have returned."""
        self.carried: dict[str, Carried] = {}
        self.read: set[str] = set()
        """The keys of the carried tensors that this stage has used."""
        self.inside_call = False
        self._new: list[tuple[weakref.ref[Tensor], int, str]] = []
        self._by_handle: dict[int, Carried] = {}
        self._replaced: dict[int, Carried] = {}
        self._replay: Replay | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling() or self.inside_call or func in METADATA:
            return func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if name == "_set_grad_enabled":  # also called by an abandoned pass that unwinds, at any time
            return func(*args, **(kwargs or {}))
        self.inside_call = True
        try:
            if self._replay is not None:
                return self._replayed(name, func, args, kwargs or {})
            if self._replaced:
                if func in _DIFFERENTIATING:
                    self._refuse_differentiating(tensors_in((args, kwargs)))
                args = self._with_stand_ins(args)
                kwargs = kwargs and dict(zip(kwargs, self._with_stand_ins(kwargs.values()), strict=True))
            result = func(*args, **kwargs) if kwargs else func(*args)
            entry = description(result, args)
            self.log.append((name, entry))
            if entry is not SAME:
                self.track((result,) if type(result) is Tensor else tensors_in(result), name)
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

    def track(self, tensors: Iterable[Tensor], name: str) -> None:
        for tensor in tensors:
            self._new.append((weakref.ref(tensor), self.count, name))
            self.count += 1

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
        return carried.stand_in

    def is_replaced(self, tensor: Tensor) -> bool:
        return id(tensor) in self._replaced

    def has_value(self, tensor: Tensor) -> bool:
        return id(tensor) not in self._replaced or self._replaced[id(tensor)].value is not None

    def find(self, tensor: Tensor) -> Carried | None:
        return self._by_handle.get(id(tensor))

    def end_stage(self, stage: int, keeps: Callable[[Carried], bool]) -> None:
        """Make `carried` what the model still holds, each with its latest value. `keeps` may add to that."""
        self.require_no_lost_write()
        new: dict[int, Carried] = {}
        names: dict[Carried, str] = {}
        for reference, number, name in self._new:
            if (identity := id(reference())) == id(None):
                continue
            carried = self._by_handle.get(identity) or new.get(identity)
            if carried is None:
                if isinstance(reference(), nn.Parameter):
                    continue
                carried = new[identity] = Carried("", handles=[reference()])  # type: ignore[list-item]
                names[carried] = name
            carried.numbers.append(number)
        self._new = []
        self.carried = {key: each for key, each in self.carried.items() if _update(each) or keeps(each)}
        ranks: Counter[str] = Counter()
        for carried in new.values():
            if torch_internals.is_held_by_python(carried.handles, 0):
                carried.value = carried.handles[0]
                carried.differentiable = carried.value.requires_grad
                kind = f"{stage}/{names[carried]}/{carried.value.ndim}/{int(carried.differentiable)}"
                carried.key = f"{kind}/{ranks[kind]}"
                self.carried[carried.key] = carried
                ranks[kind] += 1
        self._index()

    def begin_stage(self, values: Mapping[str, Tensor]) -> None:
        """`values` has a leaf for each differentiable tensor."""
        self._index()
        self.read = set()
        for key, carried in self.carried.items():
            value = carried.value = values.get(key)
            carried.differentiable = value is not None and value.requires_grad
            for handle in carried.handles:
                if value is None or carried.differentiable or not _same_memory(handle, value):
                    self._replaced[id(handle)] = carried

    def require_no_lost_write(self) -> None:
        """Stand-ins are copies, so one that is overwritten no longer agrees with views of its tensor."""
        written = [
            each for each in self.carried.values() if each.stand_in is not None and each.stand_in._version
        ]
        for carried in written:
            for other in self.carried.values():
                if (
                    other is not carried
                    and other.differentiable
                    and _same_storage(carried.value, other.value)
                ):
                    if other.stand_in is not None:
                        raise UsageError(_ALIASED)
                    other.value, other.unavailable = None, _ALIASED

    def start_replay(self, replay: Replay) -> None:
        self._replay = replay

    @property
    def replaying(self) -> bool:
        return self._replay is not None

    def end_replay(self) -> None:
        """What the model holds now are the handles of the tensors that were carried to this cut."""
        assert self._replay is not None
        replay, self._replay = self._replay, None
        if len(self.log) != len(replay.log):
            raise UsageError(_DIVERGED)
        self.carried = {key: Carried(key, list(numbers)) for key, numbers in replay.numbers.items()}
        missing = Carried("missing")
        for reference, number, _ in self._new:
            tensor = reference()
            if tensor is None or isinstance(tensor, nn.Parameter):
                continue
            carried = self.carried.get(replay.key_of.get(number, ""))
            if carried is not None and not any(tensor is each for each in carried.handles):
                carried.handles.append(tensor)
            elif carried is None and number in replay.placeholders:
                missing.handles.append(tensor)
        self._new = []
        self.carried[missing.key] = missing

    def _replayed(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        assert self._replay is not None
        replay, position = self._replay, len(self.log)
        if position >= len(replay.log) or replay.log[position][0] != name:
            raise UsageError(_DIVERGED)
        entry = replay.log[position][1]
        self.log.append((name, entry))
        if entry == SAME:
            return args[0]
        if entry == RUN:
            result = func(*args, **kwargs)
            self.track(tensors_in(result), name)
            return result

        def tensor_for(shape: Any, dtype: torch.dtype, is_cpu: bool, requires_grad: bool) -> Tensor:
            tensor = replay.tensor(self.count, shape, dtype, is_cpu).requires_grad_(requires_grad)
            self.track([tensor], name)
            return tensor

        return rebuilt(entry, tensor_for)

    def _index(self) -> None:
        self._by_handle = {id(handle): each for each in self.carried.values() for handle in each.handles}
        self._replaced = {}

    def _with_stand_ins(self, values: Iterable[Any]) -> list[Any]:
        replaced, found = self._replaced, []
        for value in values:
            kind = type(value)
            if id(value) in replaced:
                value = self.stand_in(value)
            elif kind is tuple or kind is list:
                value = kind(self._with_stand_ins(value))
            elif kind is dict:
                value = dict(zip(value, self._with_stand_ins(value.values()), strict=True))
            found.append(value)
        return found

    def _refuse_differentiating(self, tensors: Iterable[Tensor]) -> None:
        if any(id(tensor) in self._replaced and tensor.requires_grad for tensor in tensors):
            raise UsageError(
                "The model or the loss differentiates with respect to a tensor from before a cut, which no "
                "stage can do alone. Cut elsewhere."
            )


_DIVERGED = (
    "Run again up to this stage, the model's forward made other calls than it first did for this batch. On "
    "several ranks, and under a method that runs a stage again, its Python must repeat for one batch."
)


def _update(carried: Carried) -> bool:
    """Take the stand-in as the value, and forget the handles that the model has let go of."""
    used, carried.stand_in = carried.stand_in is not None, None
    held = [
        torch_internals.is_held_by_python(carried.handles, index) for index in range(len(carried.handles))
    ]
    if used:
        carried.value = carried.handles[-1]
    elif carried.value is not None and not carried.differentiable:
        # It may have been overwritten with something that is.
        carried.value = next((each for each in carried.handles if each.grad_fn is not None), carried.value)
    carried.differentiable = carried.value is not None and carried.value.requires_grad
    carried.handles = [handle for handle, is_held in zip(carried.handles, held, strict=True) if is_held]
    return any(held) and not isinstance(carried.handles[0], nn.Parameter)


def _same_memory(first: Tensor, second: Tensor) -> bool:
    return first.layout is not torch.strided or (first.device, first.data_ptr()) == (
        second.device,
        second.data_ptr(),
    )


def _same_storage(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None or first.is_sparse or second.is_sparse:
        return False
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()

"""Notes the kernels that some eager code runs, and which tensor goes where."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from sg import torch_internals
from sg.python_state.reach import is_ordinary
from sg.python_state.source import HIDDEN_READS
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


def identity(tensor: Tensor) -> Hashable:
    """Equal for tensors that are the same memory. The weak reference keeps its address from being reused."""
    if not (is_ordinary(tensor) and tensor.is_cpu) or torch_internals.is_zero_tensor(tensor):
        raise Unrecordable("a tensor is sparse, complex or of a subclass")
    return storage(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def storage(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


class KernelWatch(TorchDispatchMode):
    """Its names begin with `index`. `held` has those of the tensors that outlast the code, by identity."""

    def __init__(self, index: int, held: dict[Hashable, Name]) -> None:
        super().__init__()
        self.names: dict[Hashable, Name] = {}
        self.calls: list[Call] = []
        self.obstacle: str | None = None
        self.paused = False
        self._held, self._index, self._count = held, index, 0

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
        name = self.names[identity(tensor)] = Name(f"{self._index}.{self._count}")
        return name

    def named(self, value: Any) -> Any:
        return map_tensors(self._name, value)

    def _name(self, tensor: Tensor) -> Name:
        key = identity(tensor)
        if name := self.names.get(key) or self._held.get(key):
            return name
        raise Unrecordable("a tensor comes from outside the stage")

    def admit_draw(self, kernel: Any) -> None:
        raise Unrecordable(f"it draws random numbers ({kernel})")

    def keep(self, call: Call, given: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        self.calls.append(call)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.obstacle or self.paused or func.namespace == "profiler" or func is aten.promote_types.default:
            return func(*args, **kwargs)
        with self.noting():
            kernel, arguments = self._admitted(func, args, kwargs)
        result = func(*args, **kwargs)
        if not self.obstacle:
            given = [] if func is aten.lift_fresh.default else tensors_in((args, kwargs))
            with self.noting():
                self._add(kernel, arguments, given, result)
        return result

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
        if draws(func):
            self.admit_draw(func)
        rest = func._schema.arguments[len(args) :]
        return func, self.named([*args, *(kwargs.get(each.name, each.default_value) for each in rest)])

    def _add(self, kernel: Any, arguments: list[Any], given: list[Tensor], result: Any) -> None:
        if kernel._schema.name in ("aten::detach", "aten::alias"):
            return
        if kernel.is_view and isinstance(result, Tensor) and identity(result) in self.names:
            return  # such as a transpose of a transpose
        if kernel in _WITH_A_NUMBER and _takes_a_number(arguments, given, result):
            kernel, arguments = _WITH_A_NUMBER[kernel], [*arguments]
            arguments[1] = Constant(arguments[1], result.dtype)
        if self._count > _MAX_CALLS:
            raise Unrecordable(f"an operation makes more than {_MAX_CALLS:,} tensors")
        returns = len(kernel._schema.returns)
        results = [] if not returns else [result] if returns == 1 else list(result)
        self.keep(Call(kernel, arguments, map_tensors(self.assign_id, results)), given, tensors_in(results))


def _takes_a_number(arguments: Sequence[Any], given: Sequence[Tensor], result: Tensor) -> bool:
    """Half-precision kernels keep more of the number's digits than a tensor of their type would."""
    return (
        isinstance(arguments[0], Name)
        and type(arguments[1]) in (int, float)
        and given[0].dtype == result.dtype
        and result.dtype in (torch.float32, torch.float64)
    )


def draws(kernel: Any) -> bool:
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


class HiddenReads(TorchFunctionMode):
    def __init__(self, watch: KernelWatch) -> None:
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

"""Everything that the stages' Python code can read, so that a recording is dropped when any of it changes."""

import builtins
import dis
import functools
import inspect
import operator
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from enum import Enum
from itertools import chain
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from sg import torch_internals
from sg.engine.executors.forms import PLAIN
from sg.stages.learner import Learner
from sg.stages.part import Settings

HIDDEN_READS = {"tolist", "numpy", "__array__", "__dlpack__", "__repr__", "__format__", "apply_", "map_"}
"""They read a tensor's values without a kernel, where a recording would not see it."""
HIDDEN_READS |= {"tensor_split", "_pack_padded_sequence", "_pad_packed_sequence"}

_KNOWN_PACKAGES = {"torch", "sg", "einops", "math", "_operator", "operator", "itertools", "functools"}
_KNOWN_PACKAGES |= {"typing", "collections", "abc", "contextlib", "enum", "dataclasses"}
# Parts of those packages whose work is a side effect, or depends on more than their arguments.
_FORBIDDEN = HIDDEN_READS | {"data_ptr", "storage", "untyped_storage", "save", "load", "distributed"}
_FORBIDDEN |= {"profiler", "manual_seed", "initial_seed", "get_rng_state", "set_rng_state"}
_HARMLESS_BUILTINS = {abs, all, any, bool, dict, divmod, enumerate, filter, float, getattr, hasattr, int, len}
_HARMLESS_BUILTINS |= {isinstance, list, map, max, min, object, pow, range, reversed, round, set, slice, str}
_HARMLESS_BUILTINS |= {sorted, sum, super, tuple, type, zip}
_TORCH_CONSTANTS = (torch.dtype, torch.device, torch.layout, torch.memory_format)
_OPERATORS_MODULE = type(torch.ops.aten.add).__module__
_UNCALLED = {"__repr__", "__eq__", "__hash__", "__dict__", "__weakref__", "extra_repr"}
_UNCALLED |= {"__annotations__", "__dataclass_fields__", "__dataclass_params__", "_abc_impl"}
_CONSTRUCTORS = {"__init__", "__post_init__"}
_ATTENTION = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
_MAX_OBJECTS = 200_000
_tensor_state = operator.attrgetter("requires_grad", "_backward_hooks", "shape", "dtype")


class Unrecordable(Exception):
    """The message completes "The steps run eagerly because"."""


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


class Reach:
    """Follows attributes, and in the user's own code also classes, globals and closures.

    It refuses whatever it cannot see into, such as a file, NumPy, a clock or Python's random numbers.
    """

    def __init__(self, roots: Iterable[Any]) -> None:
        self.tensors: list[Tensor] = []
        self._instantiated: set[type] = set()
        self._containers: list[Collection[Any]] = []
        self._getters: list[Callable[[], Any]] = []
        pending, seen = [*roots, *torch_internals.global_module_hooks()], {}
        while pending:
            value = pending.pop()
            if not isinstance(value, PLAIN) and id(value) not in seen:
                seen[id(value)] = value
                pending.extend(self._parts_of(value))
            if len(seen) + len(pending) > _MAX_OBJECTS:
                raise Unrecordable("the stages hold too many Python objects to watch")
        # Most are a module's tables of hooks, for which this is far quicker.
        self._empty = [each for each in self._containers if not each]
        self._containers = [each for each in self._containers if each]
        self._contents, self._tensor_states = self._read_contents(), self._read_tensors()

    def unchanged(self) -> bool:
        try:
            contents = self._read_contents()
        except (RuntimeError, ValueError):  # a stage changed a container or a cell while it was read
            return False
        return (
            not any(self._empty)
            and len(contents) == len(self._contents)
            and all(map(operator.is_, contents, self._contents))
            and self._read_tensors() == self._tensor_states
        )

    def _read_contents(self) -> list[Any]:
        return [*chain.from_iterable(self._containers), *map(operator.call, self._getters)]

    def _read_tensors(self) -> list[Any]:
        return [*map(Tensor.data_ptr, self.tensors), *map(_tensor_state, self.tensors)]

    def _parts_of(self, value: Any) -> Iterable[Any]:
        if isinstance(value, Tensor):
            if not is_ordinary(value):
                raise Unrecordable("a stage holds a tensor that is sparse or of a subclass")
            self.tensors.append(value)
            return [value._backward_hooks, vars(value)]
        if isinstance(value, dict | list | set | tuple | frozenset):
            return [*self._items_of(value), *self._inherited(type(value)), getattr(value, "__dict__", None)]
        if isinstance(value, _ATTENTION) and not value.training:
            raise Unrecordable("attention in eval mode takes another kernel while it is recorded")
        if isinstance(value, Learner | Settings | torch.fx.Graph | range | slice | Enum):
            return ()  # an update is never recorded, and a GraphModule runs its code, not its graph
        if isinstance(value, MethodType):
            return value.__self__, value.__func__
        if isinstance(value, staticmethod | classmethod):
            return (value.__func__,)
        if isinstance(value, property):
            return (value.fget,)
        if isinstance(value, functools.partial):
            return value.func, value.args, value.keywords
        if isinstance(value, weakref.ref):
            return (value(),)
        if isinstance(value, FunctionType):
            return self._read_by(value)
        if isinstance(value, type):
            return self._members_of(value, skipped=_UNCALLED)
        if isinstance(value, ModuleType) or inspect.isroutine(value):
            if _is_known(value):
                return ()
        elif type(value).__module__ == _OPERATORS_MODULE or type(value) in _TORCH_CONSTANTS:
            return ()
        elif _keeps_all_in_its_dict(type(value)):
            return vars(value), *(() if type(value) is SimpleNamespace else self._inherited(type(value)))
        raise Unrecordable(f"a stage can reach {_name_of(value)}, which cannot be watched")

    def _items_of(self, container: Any) -> list[Any]:
        items = container.values() if isinstance(container, dict) else container
        if not isinstance(container, tuple | frozenset):
            self._containers.append(items)
        return list(items)

    def _inherited(self, kind: type) -> Iterator[Any]:
        """What an existing instance gets from its class. Only code that names a class can construct it."""
        if kind not in self._instantiated:
            self._instantiated.add(kind)
            yield from self._members_of(kind, skipped=_UNCALLED | _CONSTRUCTORS)

    def _members_of(self, kind: type, skipped: set[str]) -> Iterator[Any]:
        for base in kind.__mro__:
            if base.__module__ == "builtins" and issubclass(base, BaseException | dict | frozenset):
                continue
            if not _is_known(base):
                if base.__module__ == "builtins":
                    raise Unrecordable(f"a stage can reach {_name_of(base)}, which cannot be watched")
                self._containers.append(vars(base).values())
                yield from (each for name, each in vars(base).items() if name not in skipped)
            elif "GraphModuleImpl" in base.__qualname__:
                yield vars(base)["forward"]

    def _read_by(self, function: FunctionType) -> Iterator[Any]:
        yield from (function.__defaults__, function.__kwdefaults__)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if name == "__class__":  # for super()
                continue
            self._getters.append(functools.partial(CellType.cell_contents.__get__, cell))
            yield cell.cell_contents
        if _is_known(function):
            return
        yield vars(function)
        for step in _instructions(function.__code__):
            named = step.opcode in dis.hasname
            if step.opname in ("IMPORT_NAME", "STORE_GLOBAL") or (named and step.argval in _FORBIDDEN):
                raise Unrecordable(f"{function.__qualname__} uses {step.argval}")
            if step.opname == "LOAD_GLOBAL":
                scope = function.__globals__ if step.argval in function.__globals__ else vars(builtins)
                self._getters.append(functools.partial(scope.get, step.argval))
                yield scope.get(step.argval)


def is_ordinary(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.layout == torch.strided
        and tensor.is_cpu
        and not (
            tensor.is_nested
            or tensor.is_quantized
            or tensor.is_complex()
            or torch_internals.is_zero_tensor(tensor)
        )
    )


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _is_known(value: Any) -> bool:
    if isinstance(value, FunctionType):
        # Not __module__, which functools.wraps copies from the wrapped function.
        home = value.__globals__.get("__name__")
    elif isinstance(value, ModuleType):
        home = value.__name__
    elif value in _HARMLESS_BUILTINS:
        return True
    else:
        home = getattr(getattr(value, "__objclass__", value), "__module__", None)
    return str(home).partition(".")[0] in _KNOWN_PACKAGES


def _keeps_all_in_its_dict(kind: type) -> bool:
    """False if any of its state lies in slots or in C."""
    if kind is SimpleNamespace or issubclass(kind, torch.fx.GraphModule):
        return True
    slots = (name for base in kind.__mro__ for name in vars(base).get("__slots__", ()))
    return kind.__new__ is object.__new__ and kind.__dictoffset__ != 0 and not any(slots)


def _name_of(value: Any) -> str:
    return getattr(value, "__name__", None) or f"a {type(value).__module__}.{type(value).__name__}"

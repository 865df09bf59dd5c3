"""Finds the containers, variables and tensors that some objects' code can read."""

import builtins
import dis
import functools
import inspect
import random
import site
import sys
import sysconfig
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, is_dataclass
from enum import Enum
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from sg import torch_internals

PLAIN = (bool, int, float, complex, str, bytes, type(None))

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
_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_MAX_OBJECTS = 200_000
_MAX_ARRAY_BYTES = 2**16

MISSING: Any = object()
"""The value of a key or a variable that does not exist."""


class Unwatched:
    """A base for the engine's own objects, which change all the time and bake nothing into a graph."""


class Unwatchable:
    """A base for objects that code may read, but that are too busy to be looked into."""


class Variable(NamedTuple):
    """A value that is not in a container of its own: a global, a closure's cell, a generator's state."""

    read: Callable[[], Any]
    write: Callable[[Any], None] | None
    name: str = ""


@dataclass(eq=False, slots=True)
class Place:
    """Something that can change."""

    key: Hashable
    holder: Any
    """A dict, list, set or deque, a class, a `Variable` or a tensor."""
    attribute: str
    """The attribute or variable under which it was found; empty for an object's own attributes."""
    readers: set[int] = field(default_factory=set)
    """The groups of roots from which it can be reached."""


Child = tuple[str | None, Any]
"""An object, and the attribute that holds it; None keeps the parent's."""


class Reach:
    """Follows attributes, and in the user's own code also classes, globals and closures.

    Code of installed libraries is followed too, for as long as all of it can be watched. What cannot be seen
    into, such as a file or a clock, is an obstacle: nothing then shows that a step would repeat.
    """

    def __init__(self, groups: Sequence[Iterable[Any]], stops: Mapping[int, Iterable[Any]]) -> None:
        """`stops` has, by group, the objects that are not entered."""
        self.places: dict[Hashable, Place] = {}
        self.obstacles: dict[int, str] = {}
        self.names: dict[int, set[str]] = defaultdict(set)
        """By group, the attributes that the code which was followed mentions."""
        self._model_packages: set[str] = set()
        self._expanded: dict[int, _Expansion] = {}
        for group, roots in enumerate(groups):
            seen = set(map(id, stops.get(group, ())))
            found, postponed = self._walk(group, [*roots, *torch_internals.global_module_hooks()], seen)
            if postponed and group not in self.obstacles:
                more, _ = self._walk(group, postponed, seen, libraries=True)
                # A part of a library's globals would show its caches changing, and prove nothing.
                found += () if group in self.obstacles else more
            for key, holder, attribute in found:
                self.places.setdefault(key, Place(key, holder, attribute)).readers.add(group)

    def _walk(
        self, group: int, roots: Iterable[Any], seen: set[int], libraries: bool = False
    ) -> tuple[list[tuple[Hashable, Any, str]], list[Any]]:
        """The places, and the objects of libraries that were left for later."""
        found, postponed = [], []
        pending = deque(("", root) for root in roots)
        while pending:
            attribute, value = pending.popleft()
            if isinstance(value, PLAIN) or id(value) in seen:
                continue
            if not libraries and self._is_of_a_library(value):
                postponed.append(value)
                continue
            seen.add(id(value))
            if id(value) not in self._expanded:
                self._expanded[id(value)] = _Expansion(value)
            expansion = self._expanded[id(value)]
            self.names[group] |= expansion.names
            found += [
                (key, holder, attribute if name is None else name) for key, holder, name in expansion.places
            ]
            pending.extend((name or attribute, child) for name, child in expansion.children)
            too_many = len(seen) > _MAX_OBJECTS
            if (
                obstacle := "the stages hold too many Python objects to watch" * too_many
                or expansion.obstacle
            ):
                self.obstacles.setdefault(group, obstacle)
                if libraries or too_many:
                    break
        return found, postponed

    def _is_of_a_library(self, value: Any) -> bool:
        """Its code, or an instance such as a logger. Modules and their settings are the user's data."""
        if isinstance(value, _Members):
            value = value.kind
        if isinstance(value, FunctionType):
            return _is_installed(value.__globals__.get("__name__"))
        if isinstance(value, type):
            return _is_installed(value.__module__)
        home = type(value).__module__
        if isinstance(value, nn.Module):
            self._model_packages.add(_package(home))
        is_data = isinstance(value, _DATA) or is_dataclass(value) or _package(home) in self._model_packages
        return not is_data and hasattr(value, "__dict__") and _is_installed(home) and not _is_code(value)


_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
_DATA = (Tensor, Mapping, list, tuple, set, deque, SimpleNamespace, ModuleType, *_GENERATORS)


def _is_code(value: Any) -> bool:
    return isinstance(value, MethodType | staticmethod | classmethod | functools.partial)


class _Members(NamedTuple):
    """What an existing instance gets from one class. Only code that names a class can construct it."""

    kind: type


_members = functools.lru_cache(maxsize=4096)(_Members)


class _Expansion:
    """What one object holds."""

    def __init__(self, value: Any) -> None:
        self.value = value  # so that no other object gets its id
        self.places: list[tuple[Hashable, Any, str | None]] = []
        self.children: list[Child] = []
        self.names: frozenset[str] = frozenset()
        self.obstacle: str | None = None
        if torch_internals.is_compiled(value):
            self.obstacle = "a stage is compiled, and runs its compiled code"
        self._expand(value)

    def _expand(self, value: Any) -> None:
        if isinstance(value, Tensor):
            if not is_ordinary(value):
                self.obstacle = "a stage holds a tensor that is sparse or of a subclass"
                return
            self.places.append((id(value), value, None))
            self._hold(value._backward_hooks, vars(value))
        elif isinstance(value, Variable):
            self.places.append((id(value), value, value.name))
        elif isinstance(value, Unwatchable):
            self._cannot_watch(value)
        elif isinstance(value, _Members):
            self._class(value.kind, skipped=_UNCALLED | _CONSTRUCTORS)
        elif isinstance(value, dict | list | set | deque | tuple | frozenset):
            self._container(value)
        elif isinstance(value, Unwatched | torch.fx.Graph | range | slice | Enum):
            pass  # a GraphModule runs its code, not its graph
        elif isinstance(value, MethodType):
            self._hold(value.__self__, value.__func__)
        elif isinstance(value, staticmethod | classmethod):
            self._hold(value.__func__)
        elif isinstance(value, property):
            self._hold(value.fget)
        elif isinstance(value, functools.partial):
            self._hold(value.func, value.args, value.keywords)
        elif isinstance(value, weakref.ref):
            self._hold(value())
        elif isinstance(value, FunctionType):
            self._function(value)
        elif isinstance(value, type):
            for base in value.__mro__:
                self._class(base, skipped=_UNCALLED)
        elif not _is_constant(value):
            self._instance(value)

    def _hold(self, *values: Any) -> None:
        self.children += [(None, value) for value in values]

    def _cannot_watch(self, value: Any) -> None:
        name = getattr(value, "__name__", None) or f"a {type(value).__module__}.{type(value).__name__}"
        self.obstacle = self.obstacle or f"a stage can reach {name}, which cannot be watched"

    def _container(self, container: Any) -> None:
        if not isinstance(container, tuple | frozenset):
            self.places.append((id(container), container, None))
        self._hold(*(container.values() if isinstance(container, dict) else container))
        if type(container) not in (dict, list, set, tuple):
            self._hold(*map(_members, type(container).__mro__), getattr(container, "__dict__", None))

    def _instance(self, value: Any) -> None:
        kind = type(value)
        if isinstance(value, _ATTENTION) and not value.training:
            self.obstacle = "attention in eval mode takes another kernel while it is recorded"
        if variable := _state_of(value):
            self.places.append((id(value), variable, None))
        if isinstance(value, ModuleType) or inspect.isroutine(value):
            self._cannot_watch(value)
            if isinstance(value, ModuleType) and not _is_installed(value.__name__):
                self._attributes(vars(value), skip=lambda name: name.startswith("__"))
            elif isinstance(
                owner := getattr(value, "__self__", None), (list, dict, set, deque, *_GENERATORS)
            ):
                self._hold(owner)
            return
        if not _keeps_all_in_its_dict(kind):
            self._cannot_watch(value)
            for name in _slots_of(kind):
                read = functools.partial(getattr, value, name, MISSING)
                write = functools.partial(object.__setattr__, value, name)
                self._variable((id(value), name), name, Variable(read, write))
        if hasattr(value, "__dict__") and not torch_internals.is_compilers_own(value):
            self._attributes(vars(value))
            if kind is not SimpleNamespace:
                self._hold(*map(_members, kind.__mro__))

    def _attributes(self, attributes: dict[str, Any], skip: Callable[[str], bool] | None = None) -> None:
        self.places.append((id(attributes), attributes, ""))
        self.children += [item for item in attributes.items() if not (skip and skip(item[0]))]

    def _variable(self, key: Hashable, name: str, variable: Variable) -> None:
        self.places.append((key, variable, name))
        if (value := variable.read()) is not MISSING:
            self.children.append((name, value))

    def _class(self, kind: type, skipped: set[str]) -> None:
        if kind.__module__ == "builtins" and issubclass(kind, BaseException | dict | frozenset):
            return
        if not _is_known(kind):
            if kind.__module__ == "builtins":
                self._cannot_watch(kind)
                return
            self.places.append((id(kind), kind, ""))
            self.children += [item for item in vars(kind).items() if item[0] not in skipped]
        elif "GraphModuleImpl" in kind.__qualname__:
            self._hold(vars(kind)["forward"])

    def _function(self, function: FunctionType) -> None:
        if self.obstacle:
            self._hold(inspect.unwrap(function))
            return
        self._hold(function.__defaults__, function.__kwdefaults__)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if name != "__class__":  # for super()
                write = functools.partial(setattr, cell, "cell_contents")
                self._variable(id(cell), name, Variable(functools.partial(_contents, cell), write))
        if _is_known(function):
            return
        self._hold(vars(function))
        self.names, used_globals, forbidden = _names_in(function.__code__)
        if forbidden:
            self.obstacle = f"{function.__qualname__} uses {forbidden}"
        for name in used_globals:
            scope = function.__globals__
            scope = vars(builtins) if name not in scope and hasattr(builtins, name) else scope
            read, write = functools.partial(scope.get, name, MISSING), functools.partial(put, scope, name)
            self._variable((id(scope), name), name, Variable(read, write))


def put(mapping: dict[Any, Any], key: Any, value: Any) -> None:
    if value is MISSING:
        mapping.pop(key, None)
    else:
        mapping[key] = value


def is_ordinary(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_complex())
    )


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has not been assigned yet
        return MISSING


def _state_of(value: Any) -> Variable | None:
    """The state of a random generator or a small array, as a value that compares with ==."""
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return compared_by_value(value.getstate, value.setstate)
    if isinstance(value, np.random.RandomState):
        return compared_by_value(functools.partial(value.get_state, legacy=False), value.set_state)
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return compared_by_value(
            functools.partial(getattr, bits, "state"), functools.partial(setattr, bits, "state")
        )
    if isinstance(value, torch.Generator):
        return compared_by_value(value.get_state, value.set_state)
    if isinstance(value, np.ndarray) and value.flags.writeable and value.nbytes <= _MAX_ARRAY_BYTES:
        return compared_by_value(value.copy, functools.partial(np.copyto, value))
    return None


def compared_by_value(
    read: Callable[[], Any], write: Callable[[Any], Any] | None, name: str = ""
) -> Variable:
    """Gives the same object for as long as the state is the same, since places are compared by identity."""
    last = [read()]

    def current() -> Any:
        if not _same_state(state := read(), last[0]):
            last[0] = state
        return last[0]

    return Variable(current, write, name)


def _same_state(first: Any, second: Any) -> bool:
    if isinstance(first, dict):
        return all(_same_state(value, second[key]) for key, value in first.items())
    if isinstance(first, np.ndarray | Tensor):
        return np.asarray(first).tobytes() == np.asarray(second).tobytes()
    return first == second


@functools.lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> tuple[frozenset[str], list[str], str | None]:
    """All names and strings, the globals, and a name whose use hides something."""
    names, used_globals, forbidden = set(), dict[str, None](), None
    for step in _instructions(code):
        named = step.opcode in dis.hasname
        if isinstance(step.argval, str) and (named or step.opcode in dis.hasconst):
            names.add(step.argval)
        if step.opname in ("IMPORT_NAME", "STORE_GLOBAL") or (named and step.argval in _FORBIDDEN):
            forbidden = forbidden or step.argval
        if step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL"):
            used_globals[step.argval] = None
    return frozenset(names), list(used_globals), forbidden


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _package(module: object) -> str:
    return str(module).partition(".")[0]


@functools.cache
def _is_installed(module: str | None) -> bool:
    """Whether it is of the standard library or an installed one, other than those known to hide nothing."""
    if _package(module) in _KNOWN_PACKAGES or module == "builtins":
        return False
    file = getattr(sys.modules.get(str(module)), "__file__", None)
    return _package(module) in sys.stdlib_module_names or str(file).startswith(_LIBRARY_FOLDERS)


def _is_constant(value: Any) -> bool:
    if isinstance(value, ModuleType) or inspect.isroutine(value):
        return _is_known(value)
    return type(value).__module__ == _OPERATORS_MODULE or type(value) in _TORCH_CONSTANTS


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
    return _package(home) in _KNOWN_PACKAGES


def _slots_of(kind: type) -> list[str]:
    declared = (vars(base).get("__slots__", ()) for base in kind.__mro__)
    return [name for slots in declared for name in ([slots] if isinstance(slots, str) else slots)]


def _keeps_all_in_its_dict(kind: type) -> bool:
    """False if any of its state lies in slots or in C."""
    if kind is SimpleNamespace or issubclass(kind, torch.fx.GraphModule):
        return True
    return kind.__new__ is object.__new__ and kind.__dictoffset__ != 0 and not _slots_of(kind)

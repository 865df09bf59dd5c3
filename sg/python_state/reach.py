"""Finds the containers, variables and tensors that some objects' code can read."""

import builtins
import functools
import inspect
import random
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, is_dataclass
from enum import Enum
from types import (
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from sg import torch_internals
from sg.python_state.source import (
    CONSTRUCTORS,
    Mentions,
    codes_in,
    is_installed,
    is_known,
    is_trusted,
    is_users,
    package,
    read_bytecode,
)
from sg.python_state.variables import MISSING, Variable, in_cell, in_scope, in_slot, state_of

PLAIN = (bool, int, float, complex, str, bytes, type(None))

_TORCH_CONSTANTS = (torch.dtype, torch.device, torch.layout, torch.memory_format)
_OPERATORS_MODULE = type(torch.ops.aten.add).__module__
_UNCALLED = {"__repr__", "__eq__", "__hash__", "__dict__", "__weakref__", "extra_repr"}
_UNCALLED |= {"__annotations__", "__dataclass_fields__", "__dataclass_params__", "_abc_impl"}
_UNCALLED |= {"__annotate_func__", "__annotations_cache__"}
_ATTENTION = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
_MAX_OBJECTS = 200_000


class Unwatched:
    """A base for the engine's own objects, which change all the time and bake nothing into a graph."""


class Unwatchable:
    """A base for objects that code may read, but that are too busy to be looked into."""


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

    @property
    def has_attributes(self) -> bool:
        """Whether code reads its items as attributes of an object."""
        is_table = self.attribute in ("", "_modules", "_parameters", "_buffers")
        return is_table and isinstance(self.holder, dict | type)

    def contents(self) -> list[tuple[Any, Any]]:
        """The keys and values that `put` can replace."""
        holder = self.holder
        if isinstance(holder, Variable):
            return [(None, holder.read())] if holder.write else []
        if isinstance(holder, type | dict):
            return list(vars(holder).items() if isinstance(holder, type) else dict.items(holder))
        return list(enumerate(holder)) if type(holder) is list else []

    def put(self, key: Any, value: Any) -> None:
        if isinstance(self.holder, Variable):
            assert self.holder.write is not None
            self.holder.write(value)
        elif isinstance(self.holder, type):
            setattr(self.holder, key, value)
        else:
            self.holder[key] = value

    def written_by(self, code: Mentions) -> str | None:
        """The name of something here that the code looks as if it changes."""
        if isinstance(self.holder, Variable):
            is_filled = self.attribute in code.mutated and isinstance(self.holder.read(), np.ndarray)
            return self.attribute if is_filled or self.attribute in code.assigned else None
        if isinstance(self.holder, Tensor):
            return None
        if not self.has_attributes:
            return self.attribute if self.attribute in code.mutated else None
        names = vars(self.holder) if isinstance(self.holder, type) else self.holder
        return next((name for name in sorted(code.assigned) if name in names), None)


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
        self.mentions: dict[int, Mentions] = defaultdict(Mentions)
        """By group, in the code that was followed."""
        self.trusts_a_library = False
        """Whether a library's code was passed over. What that calls shows only when it runs."""
        self.followed: set[CodeType] = set()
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
                if key not in self.places:
                    self.places[key] = Place(key, holder, attribute)
                self.places[key].readers.add(group)

    def _walk(
        self, group: int, roots: Iterable[Any], seen: set[int], libraries: bool = False
    ) -> tuple[list[tuple[Hashable, Any, str]], list[Any]]:
        """The places, and the objects of libraries that were left for later."""
        found: list[tuple[Hashable, Any, str]] = []
        postponed = []
        pending = deque(("", root) for root in roots)
        while pending:
            attribute, value = pending.popleft()
            if type(value) in weakref.ProxyTypes:  # isinstance would ask its target, which may be gone
                self.obstacles.setdefault(group, "a stage can reach a weak proxy, which cannot be watched")
                continue
            if isinstance(value, PLAIN) or id(value) in seen:
                continue
            if type(value) in _TABLES and not value:  # most objects are a module's empty tables of hooks
                seen.add(id(value))
                found.append((id(value), value, attribute))
                continue
            if not libraries and self._is_of_a_library(value):
                postponed.append(value)
                continue
            seen.add(id(value))
            if id(value) not in self._expanded:
                self._expanded[id(value)] = _Expansion(value)
            expansion = self._expanded[id(value)]
            if expansion.mentions is not None:
                self.mentions[group].add(expansion.mentions)
                self.followed.update(codes_in(value.__code__))
            self.trusts_a_library |= expansion.is_trusted
            found += [
                (key, holder, attribute if name is None else name) for key, holder, name in expansion.places
            ]
            pending.extend(
                (name or attribute, child) for name, child in expansion.children if type(child) not in PLAIN
            )
            too_many = len(seen) > _MAX_OBJECTS
            obstacle = "the stages hold too many Python objects to watch" if too_many else expansion.obstacle
            if obstacle:
                self.obstacles.setdefault(group, obstacle)
                if libraries or too_many:
                    break
        return found, postponed

    def _is_of_a_library(self, value: Any) -> bool:
        """Its code, or an instance such as a logger. Modules and their settings are the user's data."""
        if isinstance(value, _Members):
            value = value.kind
        if isinstance(value, FunctionType | type):
            return is_installed(_home(value)) and not is_trusted(_home(value))
        home = type(value).__module__
        if isinstance(value, nn.Module):
            self._model_packages.add(package(home))
        is_data = isinstance(value, _DATA) or is_dataclass(value) or package(home) in self._model_packages
        return not is_data and hasattr(value, "__dict__") and is_installed(home) and not _is_code(value)


_TABLES = {dict, OrderedDict, set}
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
_DATA = (Tensor, Mapping, list, tuple, set, deque, SimpleNamespace, ModuleType, *_GENERATORS)


def _home(code: FunctionType | type) -> str | None:
    # Not a function's __module__, which functools.wraps copies from the wrapped function.
    return code.__module__ if isinstance(code, type) else code.__globals__.get("__name__")


def _is_followed(name: str, member: Any) -> bool:
    """Of a trusted class's members: its data, and the functions that the user has put there."""
    if isinstance(member, FunctionType):
        return is_users(_home(member))
    return isinstance(member, Tensor | dict | list | set) and not name.startswith("__")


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
        self.mentions: Mentions | None = None
        self.obstacle: str | None = None
        self.is_trusted = False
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
            self._class(value.kind, skipped=_UNCALLED | CONSTRUCTORS)
        elif isinstance(value, dict | list | set | deque | tuple | frozenset):
            self._container(value)
        elif type(value).__name__ == "frozendict" and type(value).__module__ == "builtins":
            self._hold(*value.values())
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
        self._hold(*(dict.values(container) if isinstance(container, dict) else container))
        if type(container) not in (dict, list, set, tuple):
            self._hold(*map(_members, type(container).__mro__), getattr(container, "__dict__", None))

    def _instance(self, value: Any) -> None:
        kind = type(value)
        if isinstance(value, _ATTENTION) and not value.training:
            self.obstacle = "attention in eval mode takes another kernel while it is recorded"
        if isinstance(value, nn.Module):
            swap = functools.partial(object.__setattr__, value, "__class__")
            self.places.append(
                ((id(value), "__class__"), Variable(functools.partial(type, value), swap), "__class__")
            )
        if variable := state_of(value):
            self.places.append((id(value), variable, None))
        if isinstance(value, ModuleType) or inspect.isroutine(value):
            self._cannot_watch(value)
            if isinstance(value, ModuleType) and not is_installed(value.__name__):
                self._attributes(vars(value), skip=lambda name: name.startswith("__"))
            elif isinstance(
                owner := getattr(value, "__self__", None), (list, dict, set, deque, *_GENERATORS)
            ):
                self._hold(owner)
            return
        if not _keeps_all_in_its_dict(kind):
            self._cannot_watch(value)
            for slot in _slots_of(kind):
                self._variable((id(value), slot.__name__), slot.__name__, in_slot(value, slot))
        if hasattr(value, "__dict__") and not torch_internals.is_compilers_own(value):
            self._attributes(vars(value))
            if kind is not SimpleNamespace:
                self._hold(*map(_members, kind.__mro__))

    def _attributes(self, attributes: dict[str, Any], skip: Callable[[str], bool] | None = None) -> None:
        self.places.append((id(attributes), attributes, ""))
        self.children += [item for item in list(attributes.items()) if not (skip and skip(item[0]))]

    def _variable(self, key: Hashable, name: str, variable: Variable) -> None:
        self.places.append((key, variable, name))
        if (value := variable.read()) is not MISSING:
            self.children.append((name, value))

    def _class(self, kind: type, skipped: set[str]) -> None:
        if kind.__module__ == "builtins" and issubclass(kind, BaseException | dict | frozenset):
            return
        if not is_known(kind):
            if kind.__module__ == "builtins":
                self._cannot_watch(kind)
                return
            self.places.append((id(kind), kind, ""))
            members = [item for item in vars(kind).items() if item[0] not in skipped]
            if is_trusted(kind.__module__):
                self.is_trusted, members = True, [item for item in members if _is_followed(*item)]
            self.children += members
        elif "GraphModuleImpl" in kind.__qualname__:
            self._hold(vars(kind)["forward"])

    def _function(self, function: FunctionType) -> None:
        if self.obstacle:
            self._hold(inspect.unwrap(function))
            return
        self._hold(function.__defaults__, function.__kwdefaults__)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if name != "__class__":  # for super()
                self._variable(id(cell), name, in_cell(cell))
        self.is_trusted = is_trusted(_home(function))
        if self.is_trusted or is_known(function):
            return
        self._hold(vars(function))
        self.mentions, used_globals, forbidden = read_bytecode(function.__code__)
        if is_installed(_home(function)):
            self.mentions = self.mentions.reads_only()
        if forbidden:
            self.obstacle = f"{function.__qualname__} uses {forbidden}"
        for name in used_globals:
            scope = function.__globals__
            scope = vars(builtins) if name not in scope and hasattr(builtins, name) else scope
            if type(scope.get(name)).__name__ == "lazy_import":
                # Its first use rebinds the name, which would look like a change that a stage makes.
                with suppress(ImportError):
                    scope[name] = scope[name].resolve()
            self._variable((id(scope), name), name, in_scope(scope, name))


def is_ordinary(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_complex())
    )


def _is_constant(value: Any) -> bool:
    if isinstance(value, ModuleType) or inspect.isroutine(value):
        return is_known(value)
    return type(value).__module__ == _OPERATORS_MODULE or type(value) in _TORCH_CONSTANTS


def _slots_of(kind: type) -> list[MemberDescriptorType]:
    members = (vars(base).values() for base in kind.__mro__ if "__slots__" in vars(base))
    return [each for values in members for each in values if isinstance(each, MemberDescriptorType)]


def _keeps_all_in_its_dict(kind: type) -> bool:
    """False if any of its state lies in slots or in C."""
    if kind is SimpleNamespace or issubclass(kind, torch.fx.GraphModule):
        return True
    return kind.__new__ is object.__new__ and kind.__dictoffset__ != 0 and not _slots_of(kind)

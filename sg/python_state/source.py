"""What a function's bytecode mentions, and whose code it is."""

import dis
import functools
import site
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

HIDDEN_READS = {"tolist", "numpy", "__array__", "__dlpack__", "__repr__", "__format__", "apply_", "map_"}
"""They read a tensor's values without a kernel, where a recording would not see it."""
HIDDEN_READS |= {"tensor_split", "_pack_padded_sequence", "_pad_packed_sequence"}

_KNOWN_PACKAGES = {"torch", "sg", "einops", "math", "_operator", "operator", "itertools", "functools"}
_KNOWN_PACKAGES |= {"typing", "collections", "abc", "contextlib", "enum", "dataclasses"}
# Their forward passes keep all state in modules and configs, but can call any code through registries.
_TRUSTED_PACKAGES = {"transformers", "kernels"}
# Parts of those packages whose work is a side effect, or depends on more than their arguments.
_FORBIDDEN = HIDDEN_READS | {"data_ptr", "storage", "untyped_storage", "save", "load", "distributed"}
_FORBIDDEN |= {"profiler", "manual_seed", "initial_seed", "get_rng_state", "set_rng_state"}
_HARMLESS_BUILTINS = {abs, all, any, bool, dict, divmod, enumerate, filter, float, getattr, hasattr, int, len}
_HARMLESS_BUILTINS |= {isinstance, list, map, max, min, object, pow, range, reversed, round, set, slice, str}
_HARMLESS_BUILTINS |= {sorted, sum, super, tuple, type, zip}
_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
CONSTRUCTORS = {"__init__", "__post_init__"}
_MUTATORS = {"append", "appendleft", "extend", "insert", "add", "update", "setdefault"}
_MUTATORS |= {"pop", "popleft", "popitem", "remove", "discard", "clear"}
_TORCH_DRAWS = {"rand", "randn", "randint", "rand_like", "randn_like", "randint_like", "randperm", "normal"}
_TORCH_DRAWS |= {"bernoulli", "multinomial", "bernoulli_", "normal_", "uniform_", "sample", "rsample"}
_ASSIGNMENTS = {"STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "STORE_DEREF"}
_ITEM_ASSIGNMENTS = {"STORE_SUBSCR", "DELETE_SUBSCR"}


@dataclass
class Mentions:
    """Names in some code. They only suggest what it may do, so no result may rest on one being absent."""

    names: set[str] = field(default_factory=set)
    assigned: set[str] = field(default_factory=set)
    """Attributes, globals and variables of closures."""
    mutated: set[str] = field(default_factory=set)
    """Containers, as in `log.append(x)` or `cache[key] = x`."""

    @property
    def draws_in_python(self) -> bool:
        return "random" in self.names

    @property
    def draws_in_torch(self) -> bool:
        """Dropout draws on every batch or on none, unless the code keeps some state."""
        return not self.names.isdisjoint(_TORCH_DRAWS) or ("dropout" in self.names and bool(self.assigned))

    def reads_only(self) -> "Mentions":
        """For a library, whose classes have many setters and samplers that no forward pass calls."""
        return Mentions(self.names - _TORCH_DRAWS - {"random", "dropout"})

    def add(self, other: "Mentions") -> None:
        self.names |= other.names
        self.assigned |= other.assigned
        self.mutated |= other.mutated


class Bytecode(NamedTuple):
    mentions: Mentions
    used_globals: list[str]
    forbidden: str | None
    """A name whose use hides something from a recording."""


@functools.lru_cache(maxsize=4096)
def read_bytecode(code: CodeType) -> Bytecode:
    mentions, used_globals, forbidden = Mentions(), dict[str, None](), None
    # `a.b.append` and `a.b[key]` start in the source where `a.b` does.
    name_at: dict[Any, str] = {}
    for step in chain.from_iterable(map(dis.get_instructions, codes_in(code))):
        named = step.opcode in dis.hasname
        if isinstance(step.argval, str) and (named or step.opcode in dis.hasconst):
            mentions.names.add(step.argval)
        if step.opname in ("IMPORT_NAME", "STORE_GLOBAL") or (named and step.argval in _FORBIDDEN):
            forbidden = forbidden or step.argval
        if step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL"):
            used_globals[step.argval] = None
        start = step.positions and (step.positions.lineno, step.positions.col_offset)
        if code.co_name not in CONSTRUCTORS:
            if step.opname in _ASSIGNMENTS:
                mentions.assigned.add(step.argval)
            if start in name_at and (
                step.opname in _ITEM_ASSIGNMENTS or (named and step.argval in _MUTATORS)
            ):
                mentions.mutated.add(name_at[start])
        if named or step.opname in ("LOAD_DEREF", "LOAD_FAST", "LOAD_FAST_BORROW"):
            name_at[start] = step.argval
    return Bytecode(mentions, list(used_globals), forbidden)


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """It and those of its inner functions and comprehensions."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


def package(module: object) -> str:
    return str(module).partition(".")[0]


@functools.cache
def is_installed(module: str | None) -> bool:
    """Whether it is of the standard library or an installed one, other than those known to hide nothing."""
    if package(module) in _KNOWN_PACKAGES or module == "builtins":
        return False
    file = getattr(sys.modules.get(str(module)), "__file__", None)
    return package(module) in sys.stdlib_module_names or str(file).startswith(_LIBRARY_FOLDERS)


def is_known(value: Any) -> bool:
    if isinstance(value, FunctionType):
        # Not __module__, which functools.wraps copies from the wrapped function.
        home = value.__globals__.get("__name__")
    elif isinstance(value, ModuleType):
        home = value.__name__
    elif value in _HARMLESS_BUILTINS:
        return True
    else:
        home = getattr(getattr(value, "__objclass__", value), "__module__", None)
    return package(home) in _KNOWN_PACKAGES


def is_users(module: str | None) -> bool:
    return not (is_installed(module) or package(module) in _KNOWN_PACKAGES or module == "builtins")


def is_trusted(module: str | None) -> bool:
    return package(module) in _TRUSTED_PACKAGES and is_installed(module)


def needs_watching(module: str | None) -> bool:
    """Whether code there could keep state that decides what a step computes."""
    home = package(module)
    return not (home in _KNOWN_PACKAGES or home in sys.stdlib_module_names or is_trusted(module))

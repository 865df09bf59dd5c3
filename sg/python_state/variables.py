"""State that lies in no container, behind one way to read it and one to write it."""

import functools
import random
from collections.abc import Callable
from types import CellType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

_MAX_ARRAY_BYTES = 2**16

MISSING: Any = object()
"""The value of a key or a variable that does not exist."""


class Variable(NamedTuple):
    """A value that is not in a container of its own: a global, a closure's cell, a generator's state."""

    read: Callable[[], Any]
    write: Callable[[Any], None] | None
    name: str = ""


def in_scope(scope: dict[str, Any], name: str) -> Variable:
    def write(value: Any) -> None:
        scope.pop(name, None) if value is MISSING else scope.__setitem__(name, value)

    return Variable(functools.partial(scope.get, name, MISSING), write)


def in_slot(owner: Any, slot: Any) -> Variable:
    """`slot` is the class's descriptor, which bypasses whatever the class does to guard its attributes."""

    def read() -> Any:
        try:
            return slot.__get__(owner)
        except AttributeError:
            return MISSING

    def write(value: Any) -> None:
        slot.__delete__(owner) if value is MISSING else slot.__set__(owner, value)

    return Variable(read, write)


def in_cell(cell: CellType) -> Variable:
    def read() -> Any:
        try:
            return cell.cell_contents
        except ValueError:  # the variable has not been assigned yet
            return MISSING

    def write(value: Any) -> None:
        delattr(cell, "cell_contents") if value is MISSING else setattr(cell, "cell_contents", value)

    return Variable(read, write)


def state_of(value: Any) -> Variable | None:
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
    if type(first) is list:
        return first == second
    if isinstance(first, dict):
        return all(_same_state(value, second[key]) for key, value in first.items())
    if isinstance(first, np.ndarray | Tensor):
        return np.asarray(first).tobytes() == np.asarray(second).tobytes()
    return first == second

"""The global random generators of Python and NumPy, which the engine leaves to the user's code."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np


def generator_state() -> tuple[Any, ...]:
    """A value that compares with ==."""
    numpy: Any = np.random.get_state()
    return random.getstate(), (numpy[0], numpy[1].tobytes(), *numpy[2:])


def set_generator_state(state: tuple[Any, ...]) -> None:
    python, (kind, keys, *position) = state
    random.setstate(python)
    numpy: Any = kind, np.frombuffer(keys, np.uint32), *position
    np.random.set_state(numpy)


@contextmanager
def generators_seeded(seed: int) -> Iterator[None]:
    """Seed both for a while."""
    before = generator_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        set_generator_state(before)

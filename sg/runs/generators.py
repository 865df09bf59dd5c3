"""The global generators of Python, NumPy and PyTorch's CPU, as one."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from sg.randomness import derive_seed


def global_states() -> list[Any]:
    return [random.getstate(), np.random.get_state(), torch.get_rng_state()]


def set_global_states(states: list[Any]) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(states[2])


@contextmanager
def seeded_globals(*key: object) -> Iterator[None]:
    """Unlike `sg.randomness.seeded` it holds no lock, so the engine's threads can work inside it."""
    before = global_states()
    random.seed(derive_seed("python", *key))
    np.random.seed(divmod(derive_seed("numpy", *key), 2**32))
    torch.default_generator.manual_seed(derive_seed(*key))
    try:
        yield
    finally:
        set_global_states(before)

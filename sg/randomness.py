"""Random numbers that depend on what they are for, never on which thread drew first."""

import hashlib
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

# PyTorch's default generators are shared by all threads, and dropout cannot be given another.
GENERATOR_LOCK = threading.RLock()


def derive_seed(*key: object) -> int:
    """A 63-bit seed that is the same for the same key in every process."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest()) >> 1


def _default_generators(device: torch.device | None) -> list[torch.Generator]:
    if device is None or device.type != "cuda":
        return [torch.default_generator]
    torch.cuda.init()
    index = torch.cuda.current_device() if device.index is None else device.index
    return [torch.default_generator, torch.cuda.default_generators[index]]


def generator_states(device: torch.device | None = None) -> list[torch.Tensor]:
    return [generator.get_state() for generator in _default_generators(device)]


@contextmanager
def seeded(*key: object, device: torch.device | None = None) -> Iterator[None]:
    """Seed the default generators (the CPU's, and `device`'s) from `key`, and put them back afterwards."""
    generators = _default_generators(device)
    with GENERATOR_LOCK:
        states = [generator.get_state() for generator in generators]
        for generator in generators:
            generator.manual_seed(derive_seed(*key))
        try:
            yield
        finally:
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)


def global_states() -> list[Any]:
    """Of the global generators of Python, NumPy and PyTorch's CPU."""
    return [random.getstate(), np.random.get_state(), torch.get_rng_state()]


def set_global_states(states: list[Any]) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(states[2])


@contextmanager
def seeded_globals(*key: object) -> Iterator[None]:
    """Seed those three for a while. Unlike `seeded` it holds no lock, so stages can run inside it."""
    before = global_states()
    # Python and NumPy share an algorithm, so one seed for both would give them the same numbers.
    random.seed(derive_seed("python", *key))
    np.random.seed(divmod(derive_seed("numpy", *key), 2**32))
    torch.default_generator.manual_seed(derive_seed(*key))
    try:
        yield
    finally:
        set_global_states(before)


@contextmanager
def seeded_libraries(*key: object) -> Iterator[None]:
    """`seeded_globals` for code that runs beside the stages, as a data set's does."""
    with GENERATOR_LOCK, seeded_globals(*key):
        yield

"""Random numbers that depend on what they are for, never on which thread drew first."""

import hashlib
import threading
from collections.abc import Iterator
from contextlib import contextmanager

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

"""Windows of token ids, read in memory that does not grow with their number."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import numpy as np
import torch
from einops import rearrange

from sg.data.base import Batch, Split, fingerprint, sample_places, sent_to
from sg.errors import UsageError
from sg.randomness import derive_seed

HASHED_WHOLE = 2**24
HASHED_BLOCK = 4096
FEISTEL_ROUNDS = 6


@dataclass
class TokenSplit(Split):
    """Consecutive windows of `context` ids. The target is the same window, one token later."""

    ids: np.ndarray  # may be a memory map
    context: int
    vocab_size: int
    source: Path

    def __len__(self) -> int:
        return (len(self.ids) - 1) // self.context

    def fingerprint(self) -> str:
        """Of every id or, if they are many, of blocks from all over."""
        size = len(self.ids)
        starts = range(0, size, HASHED_BLOCK) if size <= HASHED_WHOLE else sample_places(size)
        blocks = (self._checked(self.ids[start : start + HASHED_BLOCK]) for start in starts)
        return fingerprint(size, *map(fingerprint, blocks))

    def _training_batches(
        self, batch_size: int, seed: int, start: int, device: torch.device
    ) -> Iterator[Batch]:
        last_start = len(self.ids) - 1 - self.context
        for step in count(start):
            epoch, batch = divmod(step, len(self) // batch_size)
            places = np.arange(batch * batch_size, (batch + 1) * batch_size)
            windows = permuted(places, len(self), "window order", seed, epoch)
            # Each epoch cuts at other places, so that a token is seen at many positions.
            shift = derive_seed("window shift", seed, epoch) % self.context
            yield self._windows(np.minimum(windows * self.context + shift, last_start), device)

    def _evaluation_batches(self, batch_size: int, device: torch.device) -> Iterator[Batch]:
        for first in range(0, len(self), batch_size):
            yield self._windows(np.arange(first, min(first + batch_size, len(self))) * self.context, device)

    def _windows(self, starts: np.ndarray, device: torch.device) -> Batch:
        positions = rearrange(starts, "b -> b 1") + np.arange(self.context + 1)
        windows = sent_to(device, self._checked(self.ids[positions]))
        x, y = (
            part.clone(memory_format=torch.contiguous_format) for part in (windows[:, :-1], windows[:, 1:])
        )
        return x, y

    def _checked(self, ids: np.ndarray) -> torch.Tensor:
        if len(wrong := ids[(ids < 0) | (ids >= self.vocab_size)]):
            raise UsageError(
                f"{self.source} holds the token id {wrong[0]}, but the vocabulary has {self.vocab_size:,}. "
                "Check data.tokenizer, data.vocab_size and data.dtype, and that a raw file has no header."
            )
        return torch.from_numpy(np.array(ids, dtype=np.int64))


def permuted(places: np.ndarray, size: int, *key: object) -> np.ndarray:
    """What a shuffle of range(size) holds at `places`, without making the whole shuffle.

    A Feistel network permutes a square of numbers, and is applied again to those that land beyond `size`.
    """
    side = np.uint64(math.isqrt(size - 1) + 1)
    round_keys = [np.uint64(derive_seed(*key, index)) for index in range(FEISTEL_ROUNDS)]
    values, pending = places.astype(np.uint64), np.ones(len(places), dtype=bool)
    while pending.any():
        left, right = np.divmod(values[pending], side)
        for round_key in round_keys:
            left, right = right, (left + _mixed(right + round_key) % side) % side
        values[pending] = left * side + right
        pending = values >= size
    return values.astype(np.int64)


def _mixed(values: np.ndarray) -> np.ndarray:
    for _ in range(2):
        values = (values ^ (values >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
    return values >> np.uint64(32)

"""Random symbols, from which a curriculum builds Copy and Repeat Copy episodes."""

from collections.abc import Iterator
from itertools import count

import torch

from sg.data.base import Batch, Data, Split, fingerprint, private_generator
from sg.data.checks import require_integer
from sg.recurrent.curriculum import FIRST_SYMBOL

MAX_BITS = 10
MAX_LENGTH = 1000
_LARGEST_BATCH = 2**16


class RandomSymbols(Split):
    """An endless supply. The labels are the symbols again."""

    def __init__(self, tokens: int, length: int) -> None:
        self.tokens, self.length = tokens, length

    def __len__(self) -> int:
        return _LARGEST_BATCH

    def _training_batches(
        self, batch_size: int, seed: int, start: int, device: torch.device
    ) -> Iterator[Batch]:
        for step in count(start):
            yield self._draw(batch_size, device, seed, step)

    def _evaluation_batches(self, batch_size: int, device: torch.device) -> Iterator[Batch]:
        for start in range(0, len(self), batch_size):
            yield self._draw(min(batch_size, len(self) - start), device, "evaluation", start)

    def _draw(self, rows: int, device: torch.device, *key: object) -> Batch:
        generator = private_generator("symbols", *key)
        drawn = torch.randint(FIRST_SYMBOL, self.tokens, (rows, self.length), generator=generator).to(device)
        return drawn, drawn.clone()


def symbols(bits: int = 2, longest: int = 32) -> Data:
    """Every batch is new, so the training loss is already a held-out score and there are no other splits."""
    require_integer("data.bits", bits, 1, MAX_BITS)
    require_integer("data.longest", longest, 1, MAX_LENGTH)
    tokens = FIRST_SYMBOL + 2**bits
    train = RandomSymbols(tokens, longest)
    return Data(
        "Random symbols", "language", (longest,), tokens, train, None, None, fingerprint(bits, longest)
    )

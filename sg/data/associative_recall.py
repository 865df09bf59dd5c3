"""A task that needs credit to pass from one position to another."""

import torch
import torch.nn.functional as F

from sg.data.base import Data, private_generator
from sg.data.checks import require_integer, require_memory
from sg.data.in_memory import Samples, from_tensors
from sg.losses import IGNORED_LABEL

HELD_OUT = 2000


def recall(pairs: int = 8, symbols: int = 16, samples: int = 100_000, seed: int = 0) -> Data:
    """Pairs of a key and a value, and then the keys again in a new order, each labelled with its value.

    There are `symbols` keys, which a sample does not repeat, and as many values. `samples` are for training.
    """
    require_integer("data.symbols", symbols, 1)
    require_integer(f"With {symbols} symbols, data.pairs", pairs, 1, symbols)
    require_integer("data.samples", samples, 1)
    require_integer("data.seed", seed, 0)
    require_memory(f"Drawing {samples:,} sequences", (samples + 2 * HELD_OUT) * (12 * symbols + 96 * pairs))

    def draw(split: str, count: int) -> Samples:
        generator = private_generator("recall", split, seed)
        keys = torch.rand(count, symbols, generator=generator).argsort(stable=True)[:, :pairs]
        values = symbols + torch.randint(symbols, (count, pairs), generator=generator)
        asked = torch.rand(count, pairs, generator=generator).argsort(stable=True)
        tokens = torch.cat([torch.stack([keys, values], 2).flatten(1), keys.gather(1, asked)], 1)
        return tokens, F.pad(values.gather(1, asked), (2 * pairs, 0), value=IGNORED_LABEL)

    train, val, test = draw("train", samples), draw("val", HELD_OUT), draw("test", HELD_OUT)
    return from_tensors(
        "Associative recall", train, val=val, test=test, val_size=None, num_outputs=2 * symbols
    )

"""The model, the data and the recipe that every system shares."""

import math
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import nn

import sg
from sg.data import Data, tiny_shakespeare
from sg.losses import default_loss
from sg.models import GPT
from sg.randomness import seeded

CONTEXT, WIDTH, CUT, CLIP = 64, 64, "block2", 1.0
METHODS: dict[str, Callable[[], Any]] = {
    "backprop": sg.methods.Backprop,
    "local": sg.methods.Local,
    "dni": sg.methods.DNI,
    "corrected": sg.methods.Corrected,
    "delayed": sg.methods.Delayed,
    "delayed, error feedback": partial(sg.methods.Delayed, compensation="error_feedback"),
    "delayed, look-ahead": partial(sg.methods.Delayed, compensation="look_ahead"),
}


@cache
def data() -> Data:
    return tiny_shakespeare(context=CONTEXT)


def new_model(seed: int = 0) -> nn.Sequential:
    with seeded(seed, "model"):
        return GPT(data().input_shape, data().num_outputs, blocks=4, width=WIDTH)


def batches(size: int, seed: int = 0) -> Iterator[Any]:
    return data().train.training_batches(size, seed=seed)


def rate_factor(steps: int, step: int) -> float:
    """A warm-up over 5% of the steps, and a cosine down to a tenth."""
    cosine = (1 + math.cos(math.pi * min(1, step / steps))) / 2
    return min(1, (step + 1) / (0.05 * steps)) * (0.1 + 0.9 * cosine)


def new_engine(
    model: nn.Module, method: str, batch: int, rate: float, steps: int, delay: int, **options: Any
) -> sg.Engine:
    return sg.Engine(
        model,
        [CUT],
        example=next(batches(batch)),
        method=METHODS[method](),
        optimizer=partial(sg.optim.muon, lr=rate),
        lr_schedule=partial(rate_factor, steps),
        clip=CLIP,
        delay=delay,
        **options,
    )


@torch.no_grad()
def validation_loss(model: nn.Module) -> float:
    split = data().val
    assert split is not None
    total = sum(float(default_loss(model(x), y)) * len(x) for x, y in split.evaluation_batches(32))
    return total / len(split)

"""The networks that the benchmark trains. The data is random, since speed does not depend on it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from sg import models, predictors
from sg.data import Data, TensorSplit
from sg.partition import Balanced
from sg.randomness import seeded


@dataclass(frozen=True)
class Case:
    title: str
    model: str
    sizes: dict[str, int]
    input_shape: tuple[int, ...]
    stages: int
    batch_sizes: tuple[int, ...]
    predictor: str = "auto"
    predictor_sizes: dict[str, Any] = field(default_factory=dict)
    classes: int = 10

    def build(self, device: torch.device) -> nn.Module:
        with seeded("benchmark"):
            return getattr(models, self.model)(self.input_shape, self.classes, **self.sizes).to(device)

    @property
    def cuts(self) -> Balanced:
        return Balanced(self.stages)

    @property
    def factory(self) -> Callable[..., nn.Module]:
        return partial(getattr(predictors, self.predictor), **self.predictor_sizes)


IMAGE = (1, 28, 28)
CASES = {
    "fcn": Case("FCN, linear predictors", "FCN", {"layers": 4}, IMAGE, 4, (32, 256, 2048), "Linear"),
    "fcn-mlp": Case(
        "FCN, 2 x 1024 predictors",
        "FCN",
        {"layers": 4},
        IMAGE,
        4,
        (32, 256),
        "MLP",
        {"hidden": 1024, "depth": 2},
    ),
    "fcn-8": Case("FCN of 8 stages, critics", "FCN", {"layers": 8}, IMAGE, 8, (256,)),
    "deep": Case(
        "FCN of 16 stages, linear predictors", "FCN", {"layers": 16}, IMAGE, 16, (32, 2048), "Linear"
    ),
    "cnn": Case(
        "The paper's CNN", "CNN", {"channels": 64}, IMAGE, 3, (4, 16), "Conv", {"depth": 2, "kernel": 5}
    ),
    "resnet": Case("ResNet of 4 stages, critics", "ResNet", {"width": 8}, IMAGE, 4, (8, 32)),
    "gpt": Case("GPT of 4 stages, critics", "GPT", {"width": 128}, (64,), 4, (2, 16), classes=65),
}


def random_data(case: str, samples: int) -> Data:
    shape, classes = CASES[case].input_shape, CASES[case].classes
    with seeded("benchmark data"):
        if language := CASES[case].model == "GPT":
            x, y = torch.randint(classes, (2, samples, *shape))
        else:
            x, y = torch.rand(samples, *shape), torch.randint(classes, (samples,))
    task: Any = "language" if language else "classification"
    return Data("random", task, shape, classes, TensorSplit(x, y), None, None, "random")

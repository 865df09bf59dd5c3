"""The fully connected network of Jaderberg et al. (2017)."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from torch import nn

from sg.data.checks import require_integer
from sg.errors import UsageError, unknown
from sg.models.staged import MAX_DEPTH, StagedModel, require_dropout, require_room, require_sizes

ACTIVATIONS: dict[str, Callable[[], nn.Module] | None] = {
    "relu": partial(nn.ReLU, inplace=True),
    "gelu": nn.GELU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
    "none": None,
}


class FCN(StagedModel):
    """`layers - 1` hidden layers (Linear, BatchNorm, activation, dropout), then a linear head."""

    def __init__(
        self,
        input_shape: Sequence[int],
        num_outputs: int,
        layers: int = 4,
        width: int = 256,
        dropout: float = 0.0,
        batch_norm: bool = True,
        activation: str = "relu",
    ) -> None:
        super().__init__()
        features = math.prod(input_shape)
        require_integer("model.layers", layers, 1, MAX_DEPTH)
        require_sizes(width=width, num_outputs=num_outputs)
        require_dropout(dropout)
        if not isinstance(batch_norm, bool):
            raise UsageError(f"model.batch_norm must be true or false, not {batch_norm!r}.")
        if activation not in ACTIVATIONS:
            raise unknown("activation", str(activation), ACTIVATIONS)
        require_room(width * (features + (layers - 2) * width + num_outputs))

        modules: list[nn.Module] = [nn.Flatten()]
        for index in range(1, layers):
            modules.append(nn.Linear(features, width, bias=not batch_norm))
            if batch_norm:
                modules.append(nn.BatchNorm1d(width))
            if make_activation := ACTIVATIONS[activation]:
                modules.append(make_activation())
            if dropout:
                modules.append(nn.Dropout(dropout))
            self.add_module(f"layer{index}", nn.Sequential(*modules))
            modules, features = [], width
        self.add_module("head", nn.Sequential(*modules, nn.Linear(features, num_outputs)))

"""The tensors of a model's output that a head stands in for."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from sg.trees import tensors_in

Layout = Literal["pooled", "aligned", "attended"]

# Hugging Face's names for what it records on the way.
_RECORDS = ("hidden_states", "attentions", "encoder_last_hidden_state", "router_logits")


@dataclass(frozen=True)
class Output:
    """One tensor of the model's output, as a head at some site can make it."""

    index: int
    """Its place among the `results`."""
    shape: tuple[int, ...]
    """The example's."""
    layout: Layout = "pooled"
    """Whether each sample has one row of numbers, each of the activation's positions has one, or each of
    some other positions has one, such as a target sequence's."""
    feature_axis: int | None = -1
    """None if a row is a single number with no axis of its own."""
    ending: str | None = None
    """The model's last function, such as a softmax, on whose range the loss may rely."""
    parts: int = 1
    """Into how many results the model splits the batch, as for the two views of a contrastive loss."""

    @property
    def width(self) -> int:
        if self.layout == "pooled":
            return math.prod(self.shape[1:])
        return 1 if self.feature_axis is None else self.shape[self.feature_axis]

    def positions(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The sizes of all axes but the batch and the features."""
        return tuple(shape[{None: slice(1, None), 1: slice(2, None), -1: slice(1, -1)}[self.feature_axis]])

    def finished(self, rows: Tensor, sizes: Sequence[int] | None) -> list[Tensor]:
        """From a head's rows, with the features last, to the model's results at `sizes` positions."""
        if self.layout == "pooled":
            result = rows.reshape(-1, *self.shape[1:])
        elif self.feature_axis is None:
            result = rows.squeeze(-1)
        elif rows.ndim == len(self.shape):
            result = rows.movedim(-1, self.feature_axis)
        else:
            result = rows.reshape(-1, *(sizes or self.shape[1:-1]), self.width)
        if self.ending is not None:
            result = ENDINGS[self.ending](result, self.feature_axis or -1)
        return list(result.contiguous().chunk(self.parts)) if self.parts > 1 else [result.contiguous()]


ENDINGS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "softmax": lambda rows, axis: rows.softmax(axis),
    "log_softmax": lambda rows, axis: rows.log_softmax(axis),
    "normalize": lambda rows, axis: F.normalize(rows, dim=axis),
    "sigmoid": lambda rows, _: torch.sigmoid(rows),
    "log_sigmoid": lambda rows, _: F.logsigmoid(rows),
    "tanh": lambda rows, _: torch.tanh(rows),
    "softplus": lambda rows, _: F.softplus(rows),
    "exp": lambda rows, _: torch.exp(rows),
}


def result_positions(output: Any) -> list[int]:
    """Which of `tensors_in(output)` are results: floating-point, not scalars, and not records of layers."""
    items = output.items() if isinstance(output, Mapping) else [("", output)]
    tensors = [(str(key), tensor) for key, item in items for tensor in tensors_in(item)]
    return [
        position
        for position, (key, tensor) in enumerate(tensors)
        if tensor.ndim and tensor.is_floating_point() and not key.endswith(_RECORDS)
    ]


def results(output: Any) -> list[Tensor]:
    tensors = tensors_in(output)
    return [tensors[position] for position in result_positions(output)]

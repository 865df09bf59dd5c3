"""What the built-in models share: named stages, and the checks on their arguments."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from torch import nn

from sg.data.checks import require_integer, require_memory
from sg.errors import UsageError
from sg.partition.deferral import IS_DEFERRING

MAX_DEPTH = 1000


class StagedModel(nn.Sequential):
    """An nn.Sequential that is built from hyperparameters."""

    def __getitem__(self, index: Any) -> Any:
        # nn.Sequential would call the subclass's constructor with the sliced modules.
        if isinstance(index, slice):
            return nn.Sequential(OrderedDict(list(self.named_children())[index]))
        return super().__getitem__(index)


def require_sizes(**sizes: int) -> None:
    for name, size in sizes.items():
        require_integer(f"model.{name}", size, 1)


def require_dropout(dropout: float) -> None:
    if not isinstance(dropout, int | float) or not 0 <= dropout < 1:
        raise UsageError(f"model.dropout must be at least 0 and less than 1, not {dropout!r}.")


def require_room(weights: int) -> None:
    if not IS_DEFERRING.get():  # or else no process holds them all
        require_memory(f"A model with about {weights:,} weights", 4 * weights)


def image_shape(model: str, input_shape: Sequence[int]) -> tuple[int, int, int]:
    if len(input_shape) != 3:
        raise UsageError(
            f"model={model} needs images of shape (channels, height, width), not {tuple(input_shape)}."
        )
    channels, height, width = input_shape
    return channels, height, width

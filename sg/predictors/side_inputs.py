"""What a predictor may see of a batch besides its activation and labels."""

import inspect
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sg.trees import tensors_in

SideInputs = Mapping[str, Tensor]


def argument_names(model: nn.Module) -> tuple[str, ...]:
    """Those of `forward` that can be given by position."""
    try:
        parameters = inspect.signature(model.forward).parameters.values()
    except ValueError:  # a scripted module
        return ()
    return tuple(each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD)


def named_inputs(names: Sequence[str], inputs: Any) -> dict[str, Tensor]:
    """The tensors among a batch's inputs by argument, and those in a dict by their keys."""
    if not isinstance(inputs, Mapping):
        given = inputs if isinstance(inputs, tuple | list) else [inputs]
        inputs = {
            names[index] if index < len(names) else str(index): each for index, each in enumerate(given)
        }
    found: dict[str, Tensor] = {}
    for name, value in inputs.items():
        if isinstance(value, Mapping):
            found |= named_inputs((), value)
        elif isinstance(value, Tensor):
            found[name] = value.detach()
    return found


def passed_along(value: Any, sites: Collection[Any]) -> dict[str, Tensor]:
    """The tensors that a cut's module returns beside those at the positions `sites`."""
    every = enumerate(tensors_in(value))
    return {f"cut/{position}": tensor.detach() for position, tensor in every if position not in sites}


class Padding(NamedTuple):
    """Where a sequence is padded: at `value` in the side input `name` or, with no value, past its lengths."""

    name: str
    value: float | None

    def mask(self, inputs: SideInputs, activation: Tensor) -> Tensor | None:
        """(batch, time), true at real positions. None for a batch that comes without that input."""
        source = inputs.get(self.name)
        if source is None:
            return None
        source, rows = source.to(activation.device), activation.shape[:2]
        if self.value is None:
            return torch.arange(rows[1], device=source.device) < source.unsqueeze(1)
        return (source != self.value).reshape(rows) if source.numel() == rows.numel() else None

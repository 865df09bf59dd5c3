"""Describes the tensors at a cut to their predictors."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from sg.errors import UsageError
from sg.partition.crossings import ancestors, nearest_weights
from sg.partition.output_forms import describe_outputs, feature_axis
from sg.predictors import Site
from sg.predictors.side_inputs import Padding, SideInputs
from sg.predictors.site import LARGE_VOCABULARY


def describe_sites(
    cut: str,
    activations: Sequence[Tensor],
    output: Tensor,
    num_classes: int | None,
    regression: bool,
    model: nn.Module,
    inputs: SideInputs,
    returned: Any = None,
) -> list[Site]:
    """`activations` and the model's main `output` come from one trial pass, and still have their graphs.

    Given all that the model `returned`, heads will stand in for that under the user's loss.
    """
    if num_classes is not None and (regression or num_classes < 2):
        raise UsageError("Give either num_classes, at least 2, or regression=True.")
    matrix = next(iter(nearest_weights(output, 1, ndim=2)), None)
    shapes = {name: tuple(each.shape) for name, each in inputs.items()}
    axes = list(map(feature_axis, activations))
    described = [describe_outputs(*pair, returned) for pair in zip(activations, axes, strict=True)]
    sites = []
    for activation, axis, outputs in zip(activations, axes, described, strict=True):
        per_token = activation.ndim == 3 and axis == -1 and output.ndim == 3
        per_token = per_token and output.shape[:2] == activation.shape[:2]
        # A tensor with no batch axis, such as a position bias, has no label of its own.
        batched = activation.ndim > 0 and (output.ndim == 0 or len(activation) == len(output))
        labelled = batched and not any(described)
        if outputs:
            per_token = per_token and outputs[0].layout == "aligned"
            # A regressor can be told only one label for each sample or token.
            labelled = batched and (per_token or regression or output.ndim <= 2)
        width = output.shape[2 if per_token else 1 :].numel() if regression and labelled else None
        rows = outputs[0].width if outputs else num_classes
        readout = matrix.detach() if matrix is not None and len(matrix) == rows else None
        shares = readout is not None and len(readout) > LARGE_VOCABULARY and not regression
        is_sequence = batched and activation.ndim == 3 and axis == -1
        sites.append(
            Site(
                cut,
                tuple(activation.shape),
                axis,
                num_classes if labelled else None,
                width,
                per_token,
                readout,
                shares and bool(outputs or labelled),
                _final_norm(model, output) if shares else None,
                outputs,
                shapes,
                _find_padding(activation, None if per_token else output, inputs) if is_sequence else None,
            )
        )
    return sites


def _final_norm(model: nn.Module, output: Tensor) -> nn.Module | None:
    """A trainable copy of the norm just before the readout, if there is one."""
    (readout,) = nearest_weights(output, 1, ndim=2)
    nearest = {each for each in nearest_weights(output, 4) if each.shape == readout.shape[1:]}
    for module in model.modules():
        own = set(module.parameters())
        if own and own <= nearest and "Norm" in type(module).__name__:
            return copy.deepcopy(module).float().requires_grad_()
    return None


def _find_padding(activation: Tensor, output: Tensor | None, inputs: SideInputs) -> Padding | None:
    """The side input that marks the positions on which the output does not depend; else one so named."""
    rows = activation.shape[:2]
    grids = {name: each for name, each in inputs.items() if each.numel() == rows.numel() and each.ndim > 1}
    lengths = [
        name for name, each in inputs.items() if each.shape == rows[:1] and not each.is_floating_point()
    ]
    named = list(_named_masks(grids))
    unused = _unused_positions(activation, output) if output is not None and (grids or lengths) else None
    if unused is not None and unused.any():
        marked = [Padding(name, each.reshape(rows)[unused][0].item()) for name, each in grids.items()]
        marked.sort(key=lambda each: inputs[each.name].unique().numel())
        for padding in (*named, *marked, *(Padding(name, None) for name in lengths)):
            if (mask := padding.mask(inputs, activation)) is not None and mask.equal(~unused):
                return padding
    return next(iter(named), None)


def _named_masks(grids: SideInputs) -> Iterator[Padding]:
    for name, grid in grids.items():
        if name == "attention_mask":
            yield Padding(name, 0)
        elif name.endswith("key_padding_mask") and grid.dtype == torch.bool:
            yield Padding(name, 1)
        elif grid.dtype == torch.bool or "mask" in name:
            # Where the example has no padding, its one value marks real positions.
            values = grid.unique().tolist()
            if values in ([0], [1]) and not name.startswith("decoder"):
                yield Padding(name, 1 - values[0])


def _unused_positions(activation: Tensor, output: Tensor) -> Tensor | None:
    if output.grad_fn is None or activation.grad_fn not in ancestors(output.grad_fn):
        return None
    # Unequal numbers, since a norm or a softmax would cancel equal ones.
    direction = torch.arange(output.numel(), device=output.device).sin().view_as(output).to(output.dtype)
    with suppress(RuntimeError):  # cuDNN's RNNs have no backward pass in eval mode
        return ~torch.autograd.grad(output, activation, direction, retain_graph=True)[0].any(-1)
    return None

"""Describes the tensors at a cut to their predictors."""

from collections.abc import Sequence

from torch import Tensor, nn

from sg.errors import UsageError
from sg.partition.crossings import ancestors
from sg.predictors import Site


def describe_sites(
    cut: str, activations: Sequence[Tensor], output: Tensor, num_classes: int | None, regression: bool
) -> list[Site]:
    """`activations` and the model's `output` come from one trial pass, and still have their graphs."""
    if num_classes is not None and (regression or num_classes < 2):
        raise UsageError("Give either num_classes, at least 2, or regression=True.")
    readout = next((each for each in _weights(output) if each.ndim == 2), None)
    readout = readout.detach() if readout is not None and len(readout) == num_classes else None
    sites = []
    for activation in activations:
        axis = _feature_axis(activation)
        per_token = activation.ndim == 3 and axis == -1 and output.ndim == 3
        per_token = per_token and output.shape[:2] == activation.shape[:2]
        # A tensor with no batch axis, such as a position bias, has no label of its own.
        batched = activation.ndim > 0 and (output.ndim == 0 or len(activation) == len(output))
        width = output.shape[2 if per_token else 1 :].numel() if regression and batched else None
        classes = num_classes if batched else None
        sites.append(Site(cut, tuple(activation.shape), axis, classes, width, per_token, readout))
    return sites


def _weights(tensor: Tensor) -> list[Tensor]:
    """The weights that produced `tensor`, nearest first."""
    nodes = ancestors(tensor.grad_fn) if tensor.grad_fn else ()
    leaves = (getattr(node, "variable", None) for node in nodes)
    return [leaf for leaf in leaves if isinstance(leaf, nn.Parameter) and leaf.numel()]


def _feature_axis(activation: Tensor) -> int:
    """Channels first or features last? The nearest weights tell, unless both axes have their width."""
    if activation.ndim < 3:
        return -1
    for weight in _weights(activation)[:2]:
        widths = weight.shape if weight.ndim == 2 else weight.shape[:1]
        first = weight.ndim != 2 and activation.shape[1] in widths
        if first != (activation.shape[-1] in widths) or (first and weight.ndim == activation.ndim):
            return 1 if first else -1
    return 1 if activation.ndim in (4, 5) else -1

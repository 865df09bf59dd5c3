"""The default task loss."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from sg.errors import UsageError
from sg.trees import tensors_in

Loss = Callable[[Any, Any], Tensor]

IGNORED_LABEL = -100


def main_output(output: Any) -> Tensor:
    """The logits or predictions in a model's output: its first tensor that is not a scalar."""
    tensors = tensors_in(output)
    if not tensors:
        raise UsageError(f"The model returned a {type(output).__name__} that holds no tensor.")
    return next((tensor for tensor in tensors if tensor.ndim), tensors[0])


def default_loss(output: Any, labels: Tensor) -> Tensor:
    """The batch mean of cross-entropy for integer labels (classes last), else of the squared error."""
    prediction = main_output(output)
    if prediction.element_size() < 4:
        prediction = prediction.float()
    if labels.is_floating_point():
        if prediction.squeeze().shape == labels.squeeze().shape:
            return F.mse_loss(prediction, labels.reshape_as(prediction))
    elif labels.shape in (prediction.shape[:-1], (*prediction.shape[:-1], 1)) and prediction.shape[-1] > 1:
        if prediction.ndim > 2:
            prediction = rearrange(prediction, "... classes -> (...) classes")
        return F.cross_entropy(prediction, labels.flatten().long())
    raise UsageError(
        f"The default loss cannot compare an output of shape {tuple(prediction.shape)} with "
        f"{labels.dtype} labels of shape {tuple(labels.shape)}. Pass a loss of your own."
    )


def labelled_share(labels: Any) -> Tensor | float:
    """The share of a batch of token labels that the loss counts."""
    if not isinstance(labels, Tensor) or labels.is_floating_point() or labels.ndim < 2:
        return 1.0
    return (labels != IGNORED_LABEL).sum().clamp_min(1) / labels.numel()

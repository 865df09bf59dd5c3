"""The default task loss."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from sg.errors import UsageError
from sg.trees import map_tensors, tensors_in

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


def soft_label_loss(output: Any, labels: Tensor) -> Tensor:
    """The batch mean of cross-entropy with a probability for each class."""
    return F.cross_entropy(main_output(output).flatten(0, -2), labels.flatten(0, -2))


def is_regression(labels: Any, output: Tensor) -> bool:
    return isinstance(labels, Tensor) and labels.is_floating_point() and labels.numel() == output.numel()


def task_loss(loss: Loss, output: Any, labels: Any) -> Tensor:
    """A user's loss gets labels of its own to overwrite, since other stages read them too."""
    return loss(output, labels if loss is default_loss else map_tensors(Tensor.clone, labels))


def labelled_share(labels: Any, dtype: torch.dtype = torch.float32) -> Tensor | float:
    """The share of a batch's class labels that the default loss counts. It is never zero."""
    if not isinstance(labels, Tensor) or labels.is_floating_point():
        return 1.0
    return (labels != IGNORED_LABEL).sum(dtype=dtype).clamp_min(1) / labels.numel()


def reported(loss: Tensor, labels: Any) -> Tensor:
    """A mean over no labels is NaN, though its gradient is zero. It is no reason to stop."""
    if not isinstance(labels, Tensor) or labels.dtype != torch.long:
        return loss.detach()
    return loss.detach().where((labels != IGNORED_LABEL).any() | (loss == loss), 0)

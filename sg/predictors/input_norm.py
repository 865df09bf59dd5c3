"""A layer norm for a head's input, with a cheap second derivative."""

from typing import Any

import torch
from torch import Tensor

_MARK = "_sg_own_leaf"


def own_leaf(activation: Tensor) -> Tensor:
    """A leaf that only its maker can differentiate for, and then only once."""
    leaf = activation.detach().requires_grad_()
    setattr(leaf, _MARK, True)
    return leaf


def is_own_leaf(activation: Tensor) -> bool:
    return hasattr(activation, _MARK)


def input_norm(features: Tensor, eps: float) -> Tensor:
    """Over the last axis. No trained weight may lie before it, since its Jacobian counts as a constant."""
    with torch.autocast(features.device.type, enabled=False):  # its backward pass would not follow a cast
        return _Norm.apply(features, eps)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, eps: float) -> Tensor:
        normalized, *statistics = torch.native_layer_norm(features, features.shape[-1:], None, None, eps)
        ctx.save_for_backward(features, *statistics)
        return normalized

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        features, mean, inverse_deviation = ctx.saved_tensors
        return _TimesJacobian.apply(gradient, features.detach(), mean, inverse_deviation), None


class _TimesJacobian(torch.autograd.Function):
    """The Jacobian is symmetric, so this is its own backward pass: one kernel, where PyTorch runs thirty."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, features: Tensor, *statistics: Tensor) -> Tensor:
        ctx.save_for_backward(features, *statistics)
        return torch.ops.aten.native_layer_norm_backward(
            gradient, features, features.shape[-1:], *statistics, None, None, (True, False, False)
        )[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _TimesJacobian.apply(gradient, *ctx.saved_tensors), None, None, None

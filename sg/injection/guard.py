"""Turns a gradient that would leak into an error."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from sg.errors import LeakError


class _Refuse(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, message: str) -> Tensor:
        ctx.message = message
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise LeakError(ctx.message)


def guarded(tensor: Tensor, message: str) -> Tensor:
    """The same values, free to read, but a backward pass through them raises `message`."""
    return _Refuse.apply(tensor, message) if tensor.requires_grad else tensor

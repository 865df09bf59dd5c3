"""Turns a gradient that would leak into an error."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from sg.errors import LeakError


class _Refuse(torch.autograd.Function):
    @staticmethod
    def forward(tensor: Tensor, message: str) -> Tensor:
        return tensor.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, str], output: Tensor) -> None:
        ctx.message = inputs[1]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise LeakError(ctx.message)


def guarded(tensor: Tensor, message: str) -> Tensor:
    """The same values, free to read, but a backward pass through them raises `message`."""
    return _Refuse.apply(tensor, message) if tensor.requires_grad else tensor

"""Copies of messages that keep their layout, since the layout picks the kernels and so the rounding."""

from typing import Any

import torch
from torch import Tensor

from sg.replay.forms import form
from sg.trees import map_tensors, tensors_in


def empty_buffers(message: Any, device: torch.device | str) -> Any:
    """The message with uninitialised tensors. One whose elements overlap comes out dense."""
    return map_tensors(lambda tensor: _empty_buffer(tensor, device), message)


def copied(message: Any) -> Any:
    return map_tensors(
        lambda tensor: (
            _empty_buffer(tensor, tensor.device).copy_(tensor) if _writable(tensor) else tensor.clone()
        ),
        message,
    )


def fits(message: Any, buffers: Any) -> bool:
    """Whether a graph that reads `buffers` can be given `message` by copying."""
    if any(each.requires_grad or each.is_sparse for each in tensors_in((message, buffers))):
        return False
    same_form = form(empty_buffers(message, "meta")) == form(empty_buffers(buffers, "meta"))
    return same_form and all(map(_writable, tensors_in(buffers)))


def fill(buffers: Any, message: Any) -> Any:
    for buffer, tensor in zip(tensors_in(buffers), tensors_in(message), strict=True):
        buffer.copy_(tensor)
    return buffers


def _empty_buffer(tensor: Tensor, device: torch.device | str) -> Tensor:
    if _writable(tensor):
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=device)


def _writable(tensor: Tensor) -> bool:
    """Whether each element has memory of its own."""
    if tensor.is_sparse:
        return False
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return False
        reach += stride * (size - 1)
    return True

"""What a backward pre-hook needs to run inside `torch.func.grad` and `torch.func.vjp`."""

from typing import Any

import torch
from torch import Tensor

from sg.trees import map_tensors


def depth(tensor: Tensor) -> int:
    """How many of `torch.func`'s transforms have wrapped it."""
    inner = torch.func.debug_unwrap(tensor, recurse=False)
    return 0 if inner is tensor else 1 + depth(inner)


def is_batched(tensor: Tensor) -> bool:
    """Whether `vmap` hides an axis of it."""
    return torch.func.debug_unwrap(tensor).ndim != tensor.ndim


def unwrapped(value: Any) -> Any:
    """Ordinary tensors with no graph, for use outside the transform."""
    return map_tensors(lambda tensor: torch.func.debug_unwrap(tensor).detach(), value)

"""The tensors that autograd saves for a backward pass."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from sg import torch_internals


def stashed_weights(changing: set[int]) -> Any:
    """Copy the weights that autograd saves. It would not notice a change, which fused optimisers hide."""

    def pack(tensor: Tensor) -> tuple[Tensor, int]:
        # A layer may have given its weight new data since the addresses were taken.
        is_weight = isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter)
        tensor = tensor.detach()
        if is_weight or tensor.untyped_storage().data_ptr() in changing:
            tensor = tensor.clone()
        return tensor, tensor._version

    return torch.autograd.graph.saved_tensors_hooks(pack, _unpack)


def _unpack(packed: tuple[Tensor, int]) -> Tensor:
    if packed[0]._version != packed[1]:
        raise RuntimeError("A tensor that the backward pass needs was modified by an in-place operation.")
    return packed[0]


def saving_is_intercepted() -> bool:
    """Whether someone else's hook, such as checkpointing's, takes the tensors that are saved now."""
    hooks = torch_internals.top_saved_tensors_hooks(False)
    return hooks is not None and hooks[1] is not _unpack


def recomputes(nodes: Iterable[Any]) -> bool:
    """Whether the backward pass will get a saved tensor from someone else's hook, as checkpointing does."""
    return any(hook is not _unpack for node in nodes for hook in torch_internals.unpack_hooks(node))

"""Lets a model run without leaving a trace on the user's objects."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from sg.python_state.footprint import of_other_threads
from sg.python_state.snapshot import PythonState

# A model whose forward pass writes to a larger weight is too rare to double the memory of all others for.
_LARGEST_COPIED_WEIGHT = 2**20
PLACEHOLDER_MARK = "_sg_placeholder"
"""An attribute of a weight whose values are on another rank."""


@contextmanager
def kept_python_state(roots: Iterable[Any]) -> Iterator[None]:
    """Afterwards, put back the attributes, containers, variables and tensors that `roots` can reach.

    What another thread uses is left as it is, since its changes cannot be told from those made here.
    """
    roots = list(roots)
    modules = (module for root in roots if isinstance(root, nn.Module) for module in root.modules())
    # Their first call is meant to change them for good.
    lazy = [module for module in modules if isinstance(module, nn.modules.lazy.LazyModuleMixin)]
    state = PythonState([roots], {0: lazy})
    copies = [
        (tensor, tensor.data, tensor.detach().clone() if _may_be_written(tensor) else None)
        for tensor in state.tensors
        if tensor.is_leaf and not (tensor.is_meta or tensor.is_inference())
    ]
    foreign = of_other_threads()
    try:
        yield
    finally:
        for change in state.update():
            if change.reversible and not foreign.writes(change.place):
                change.set(change.before)
        for tensor, data, values in copies:
            if not tensor.is_set_to(data):
                tensor.data = data
            if values is not None and id(tensor) not in foreign.keys and not _same_values(data, values):
                # Through .data, so that graphs in flight do not see a new version.
                data.copy_(values)


def _may_be_written(tensor: Tensor) -> bool:
    if hasattr(tensor, PLACEHOLDER_MARK):
        return False
    return not isinstance(tensor, nn.Parameter) or tensor.numel() <= _LARGEST_COPIED_WEIGHT


def _same_values(first: Tensor, second: Tensor) -> bool:
    """A tensor that has not changed is never written: it may be expanded, or mapped from a read-only file."""
    return torch.equal(first, second) or bool(((first == second) | (first.isnan() & second.isnan())).all())

"""What a graph bakes in, as values that can be compared."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

if TYPE_CHECKING:
    from sg.methods.base import Worker

_PLAIN = (bool, int, float, complex, str, bytes, type(None))
_MODULE_INTERNALS = set(vars(nn.Module())) - {
    "training",
    "_parameters",
    "_buffers",
    "_modules",
    "_forward_hooks",
    "_forward_pre_hooks",
    "_backward_hooks",
    "_backward_pre_hooks",
}


def form(message: Any) -> Hashable:
    """All of a message but its tensors' values."""
    return _described(message, _tensor_form, _opaque)


def python_state(worker: "Worker") -> dict[str, Hashable]:
    """The stage's attributes by name, with each tensor's identity and address. It keeps those tensors alive."""
    stage = worker.stage
    holders = {"the worker's ": vars(worker), "the stage's ": vars(stage)}
    holders["the loss's "] = getattr(stage.loss, "__dict__", {})
    for part in stage.parts:
        for path, module in part.module.named_modules():
            attributes = {name: each for name, each in vars(module).items() if name not in _MODULE_INTERNALS}
            holders[f"{part.name}/{path} ({type(module).__name__})."] = attributes
        if optimizer := part.learner.optimizer:
            holders[f"{part.name}/optimiser."] = {
                "state": list(optimizer.state.values()),
                "param_groups": optimizer.param_groups,
            }
    return {
        prefix + name: _described(value, _Same, id)
        for prefix, attributes in holders.items()
        for name, value in attributes.items()
    }


def first_difference(before: Mapping[str, Hashable], after: Mapping[str, Hashable]) -> str | None:
    if before == after:
        return None
    return next(name for name in (*before, *after) if before.get(name, ...) != after.get(name, ...))


def _described(
    value: Any, tensor: Callable[[Tensor], Hashable], other: Callable[[Any], Hashable]
) -> Hashable:
    if isinstance(value, Tensor):
        return tensor(value)
    if isinstance(value, _PLAIN):
        return value if value == value else "nan"
    if isinstance(value, tuple | list):
        return type(value), *[_described(item, tensor, other) for item in value]
    if isinstance(value, Mapping):
        return type(value), *[(key, _described(item, tensor, other)) for key, item in value.items()]
    return other(value)


def _tensor_form(tensor: Tensor) -> Hashable:
    strides = None if tensor.is_sparse else tensor.stride()
    return tensor.shape, strides, tensor.dtype, tensor.device.type, tensor.requires_grad


def _opaque(value: Any) -> Hashable:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return type(value), *[form(getattr(value, field.name)) for field in dataclasses.fields(value)]
    # Nothing shows that an unknown object is the same as last time, so it equals nothing.
    return value if type(value).__module__ == "torch" and isinstance(value, Hashable) else object()


class _Same:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.key = id(tensor), None if tensor.is_sparse else tensor.data_ptr(), tensor.requires_grad

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

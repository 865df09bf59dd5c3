"""What a graph of either kind bakes in: a batch's form, perhaps its number, and PyTorch's switches."""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from sg.partition.paused import Paused
from sg.partition.splitting import process_switches
from sg.python_state.reach import PLAIN

_OPERATORS = (
    "add radd sub rsub mul rmul mod floordiv truediv pow rpow lshift rshift and or eq ne lt le gt ge bool"
)


def form(value: Any) -> Hashable:
    """All of a message but its tensors' values."""
    if isinstance(value, Tensor):
        strides = None if value.is_sparse else value.stride()
        return value.shape, strides, value.dtype, value.device.type, value.requires_grad
    if isinstance(value, UntypedStorage):  # cuDNN's RNNs view their weights through one
        return UntypedStorage, value.data_ptr(), value.nbytes()
    if isinstance(value, tuple | list):
        return type(value), *map(form, value)
    if isinstance(value, PLAIN) or type(value).__module__ == "torch":
        return value if value == value else "nan"
    if isinstance(value, Paused):  # the guard and the trace show that its Python repeats
        return Paused
    if isinstance(value, Mapping):
        return type(value), *[(key, form(item)) for key, item in value.items()]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return type(value), *[form(getattr(value, field.name)) for field in dataclasses.fields(value)]
    # Nothing shows that an unknown object is the same as last time, so it equals nothing.
    return object()


class WatchedNumber(int):
    """A batch's number that notes whether anything is worked out from it."""

    used = False


def _noting_use(name: str) -> Any:
    def operator(number: WatchedNumber, *others: Any) -> Any:
        number.used = True
        return getattr(int, name)(number, *others)

    return operator


for _name in _OPERATORS.split():
    setattr(WatchedNumber, f"__{_name}__", _noting_use(f"__{_name}__"))


def in_function_mode() -> bool:
    # A mode overrides every argument, even one that is no tensor.
    return torch.overrides.has_torch_function((None,))


def surroundings() -> Hashable:
    """PyTorch's own switches that decide which kernels a step runs."""
    return (
        torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
        in_function_mode(),
        process_switches(),
    )

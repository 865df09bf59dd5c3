"""The log of a forward pass's calls of PyTorch: what each returned, with forms in place of tensors."""

import base64
import json
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from sg.trees import tensors_in

_PROPERTIES = (
    "shape",
    "dtype",
    "device",
    "ndim",
    "layout",
    "requires_grad",
    "is_cpu",
    "is_cuda",
    "is_nested",
)
METADATA = {getattr(Tensor, name).__get__ for name in _PROPERTIES}
"""Calls that a placeholder answers as the real tensor would."""
METADATA |= {Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point}

# They take only the form of their other arguments.
_FORM_TAKING = {"to", "type_as", "expand_as", "view_as", "reshape_as"}

RUN = ["run"]
"""For a result that the log cannot hold: make the call again."""
_NUMBERS = (bool, int, float, str, type(None))


Number = tuple[int, int]
"""A call's position in the log, and a tensor's position in its result."""


class Call(NamedTuple):
    name: str
    site: int
    """Its line in the function that made it, which tells apart calls of one name."""
    result: Any
    optional: bool
    """Whether a replay may leave it out."""


def values_read(name: str, args: Any, kwargs: Any) -> list[Tensor]:
    """A call's tensors, without those of which it takes only the shape, the type or the device."""
    if name.startswith("new_") or name.endswith("_like"):
        args = args[1:]
    return tensors_in((args[:1] if name in _FORM_TAKING else args, kwargs))


class _Unloggable(Exception):
    pass


def description(result: Any, args: Any) -> Any:
    if result is None and not any(isinstance(each, Tensor | list | tuple) for each in args):
        return RUN  # it sets one of PyTorch's switches
    try:
        return _described(result, args[0] if args else None)
    except _Unloggable:
        return RUN


def _described(result: Any, first_argument: Any) -> Any:
    """The result with its tensors' forms in their place. Every container becomes a list with a tag."""
    kind, same = type(result), result is first_argument
    is_tensor = kind is Tensor or (same and kind is nn.Parameter)
    if is_tensor and result.layout is torch.strided and not result.is_nested:
        return ["tensor", result.shape, result.dtype, result.is_cpu, result.requires_grad, same]
    if kind in _NUMBERS:
        return result
    if kind in (tuple, list, torch.Size) or kind.__module__ == "torch.return_types":
        return [kind.__name__, *(_described(item, first_argument) for item in result)]
    if kind is np.ndarray and result.dtype.kind in "biuf":
        return ["array", result.dtype.str, result.shape, result.flatten().tolist()]
    raise _Unloggable


def rebuilt(entry: Any, tensor_for: Callable[..., Tensor]) -> Any:
    """The result from its description. `tensor_for` is called with each tensor's form, in order."""
    if not isinstance(entry, list):
        return entry
    tag, *items = entry
    if tag == "tensor":
        return tensor_for(*items)
    if tag == "array":
        return np.array(items[2], dtype=items[0]).reshape(items[1])
    kind = {"tuple": tuple, "list": list, "Size": torch.Size}.get(tag) or getattr(torch.return_types, tag)
    return kind([rebuilt(item, tensor_for) for item in items])


def encoded(content: Any) -> str:
    """As one short string, which a checkpoint and the wire both take."""
    text = json.dumps(content, default=_to_json, separators=(",", ":"))
    return base64.b64encode(zlib.compress(text.encode(), 1)).decode()


def decoded(text: str) -> Any:
    return json.loads(zlib.decompress(base64.b64decode(text)), object_hook=_from_json)


def _to_json(value: torch.dtype | bytes) -> dict[str, str]:
    return (
        {"bytes": value.hex()} if isinstance(value, bytes) else {"dtype": str(value).removeprefix("torch.")}
    )


def _from_json(value: dict[str, Any]) -> Any:
    if value.keys() == {"bytes"}:
        return bytes.fromhex(value["bytes"])
    return vars(torch)[value["dtype"]] if value.keys() == {"dtype"} else value

"""The log of a forward pass's calls of PyTorch, from which its Python can run again without computing.

A stage that cannot resume a paused pass, because it is on another rank or the batch is an old one, runs the
model's `forward` from the start. Up to its cut each call is answered from the log: with the number that it
returned, so that every branch goes the same way, or with a placeholder tensor of the same shape.
"""

import base64
import json
import math
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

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

RUN, SAME = ["run"], ["same"]
"""Results that the log cannot hold: make the call again; or return its first argument, a parameter."""
_NUMBERS = (bool, int, float, str, type(None))


class Unloggable(Exception):
    pass


def described(result: Any) -> Any:
    """The result with its tensors' forms in their place. Every container becomes a list with a tag."""
    kind = type(result)
    if kind is Tensor and result.layout is torch.strided and not result.is_nested:
        return ["tensor", result.shape, result.dtype, result.is_cpu, result.requires_grad]
    if kind in _NUMBERS:
        return result
    if kind in (tuple, list, torch.Size) or kind.__module__ == "torch.return_types":
        return [kind.__name__, *map(described, result)]
    if kind is np.ndarray and result.dtype.kind in "biuf":
        return ["array", result.dtype.str, result.shape, result.flatten().tolist()]
    raise Unloggable


def description(result: Any, args: Any) -> Any:
    if isinstance(result, nn.Parameter) and args and result is args[0]:
        return SAME
    if result is None and not any(isinstance(each, Tensor | list | tuple) for each in args):
        return RUN  # it sets one of PyTorch's switches
    try:
        return described(result)
    except Unloggable:
        return RUN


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


class Placeholders:
    """Tensors that share one block of NaNs, so that code which reads them unseen cannot pass for right."""

    def __init__(self) -> None:
        self._blocks: dict[tuple[torch.dtype, torch.device], Tensor] = {}

    def make(self, shape: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
        size, block = math.prod(shape), self._blocks.get((dtype, device))
        if block is None or len(block) < size:
            value = math.nan if dtype.is_floating_point else 0
            block = self._blocks[dtype, device] = torch.full([size], value, dtype=dtype, device=device)
        return block[:size].view(shape).detach()


@dataclass
class Replay:
    """A log, and the tensors that were alive where it ends."""

    log: list[Any]
    numbers: Mapping[str, list[int]]
    """By key, which of the log's results each carried tensor is."""
    values: Mapping[str, Tensor]
    source: Placeholders
    device: torch.device
    placeholders: set[int] = field(default_factory=set)
    """The numbers of the results that were answered with one."""

    def __post_init__(self) -> None:
        self.key_of = {number: key for key, numbers in self.numbers.items() for number in numbers}

    def tensor(self, number: int, shape: Any, dtype: torch.dtype, is_cpu: bool) -> Tensor:
        """The real values where they were carried, since the model may keep the tensor for later batches."""
        value = self.values.get(self.key_of.get(number, ""))
        if value is not None and list(value.shape) == list(shape):
            return value.detach()
        self.placeholders.add(number)
        return self.source.make(shape, dtype, torch.device("cpu") if is_cpu else self.device)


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

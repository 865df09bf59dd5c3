"""Nested tensors and plain values as JSON and raw bytes. Reading them imports and unpickles nothing."""

import dataclasses
import io
import json
import math
import struct
import sys
from collections import OrderedDict
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sg.errors import UsageError

_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "Size": torch.Size}
_MAPPINGS: dict[str, Any] = {"dict": dict, "OrderedDict": OrderedDict}
_LENGTHS = struct.Struct("<QQ")  # of the whole packet, and of its JSON


class TensorLayout(NamedTuple):
    """A tensor without its values. The strides travel too, since they decide how kernels round."""

    dtype: str
    shape: Sequence[int]
    strides: Sequence[int]
    on_cpu: bool

    @property
    def stored_shape(self) -> list[int]:
        """An expanded axis is sent once."""
        return [
            size if stride else min(size, 1) for size, stride in zip(self.shape, self.strides, strict=True)
        ]

    @property
    def nbytes(self) -> int:
        return math.prod(self.stored_shape) * _dtype(self.dtype).itemsize

    def restored(self, content: Tensor, device: torch.device | None = None) -> Tensor:
        """A tensor with memory of its own, from its bytes."""
        dtype, home = _dtype(self.dtype), "cpu" if self.on_cpu else device
        tensor = torch.empty_strided(self.stored_shape, self.strides, dtype=dtype, device=home)
        if tensor.numel():
            tensor.copy_(content.view(dtype).view(tensor.shape))
        return tensor.set_(tensor.untyped_storage(), 0, self.shape, self.strides)


def flatten(value: Any) -> tuple[Any, list[TensorLayout], list[Tensor]]:
    """An outline that JSON can hold, and the layout and bytes of each tensor in it."""
    found: dict[int, tuple[int, Tensor]] = {}

    def outline(each: Any) -> Any:
        kind = type(each)
        if each is None or kind in (bool, int, float, str):
            return each
        if isinstance(each, Tensor) and each.layout == torch.strided and each.grad_fn is None:
            return ["tensor", found.setdefault(id(each), (len(found), each))[0]]
        if kind in _SEQUENCES.values():
            return [kind.__name__, *map(outline, each)]
        if kind in _MAPPINGS.values():
            return [kind.__name__, *([outline(key), outline(item)] for key, item in each.items())]
        if kind is torch.dtype:
            return ["dtype", str(each)]
        if _is_record(kind) and "<locals>" not in kind.__qualname__:
            return ["record", kind.__module__, kind.__qualname__, outline(_contents(each))]
        raise UsageError(
            f"This {kind.__name__} cannot travel between ranks. Dense, detached tensors, numbers, strings "
            "and None can, in tuples, lists and dicts, and in named tuples or dataclasses that are not "
            "defined inside a function."
        )

    outlined = outline(value)
    layouts, contents = [], []
    for _, tensor in found.values():
        layout = TensorLayout(str(tensor.dtype), tuple(tensor.shape), tensor.stride(), tensor.is_cpu)
        stored = tensor.detach().resolve_conj().resolve_neg().as_strided(layout.stored_shape, layout.strides)
        layouts.append(layout)
        contents.append(stored.contiguous().as_strided([stored.numel()], [1]).view(torch.uint8))
    return outlined, layouts, contents


def unflatten(outline: Any, tensors: Sequence[Tensor]) -> Any:
    if not isinstance(outline, list):
        return outline
    kind, *items = outline
    if kind == "tensor":
        return tensors[items[0]]
    if kind == "dtype":
        return _dtype(items[0])
    if kind == "record":
        return _record(items[0], items[1], unflatten(items[2], tensors))
    if kind in _MAPPINGS:
        return _MAPPINGS[kind]((unflatten(key, tensors), unflatten(item, tensors)) for key, item in items)
    return _SEQUENCES[kind]([unflatten(item, tensors) for item in items])


def packed(value: Any) -> Tensor:
    outline, layouts, contents = flatten(value)
    text = json.dumps([outline, layouts]).encode()
    starts = _starts(len(text), layouts)
    packet = torch.zeros(starts[-1], dtype=torch.uint8)
    head = _LENGTHS.pack(len(packet), len(text)) + text
    packet.numpy().data[: len(head)] = head
    for start, content in zip(starts, contents, strict=False):
        packet[start : start + len(content)] = content
    return packet


def packet_length(beginning: Tensor) -> int:
    return _LENGTHS.unpack_from(beginning.numpy().data)[0]


def unpacked(packet: Tensor) -> Any:
    """The value shares no memory with `packet`."""
    memory = packet.numpy().data
    _, length = _LENGTHS.unpack_from(memory)
    outline, described = json.loads(bytes(memory[_LENGTHS.size : _LENGTHS.size + length]))
    layouts = [TensorLayout(*each) for each in described]
    places = zip(_starts(length, layouts), layouts, strict=False)
    return unflatten(outline, [each.restored(packet[start : start + each.nbytes]) for start, each in places])


def saved(state: Any) -> Tensor:
    """A state in the format of a checkpoint, which keeps what modules attach to theirs."""
    buffer = io.BytesIO()
    torch.save(state, buffer)
    return torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8)


def loaded(content: Tensor) -> Any:
    return torch.load(io.BytesIO(content.numpy().data), map_location="cpu", weights_only=True)


def _starts(text_length: int, layouts: Sequence[TensorLayout]) -> list[int]:
    """Where each tensor begins, aligned for any dtype, and then where the packet ends."""
    starts = [0]
    for length in (_LENGTHS.size + text_length, *(layout.nbytes for layout in layouts)):
        starts.append(starts[-1] + length + -length % 16)
    return starts[1:]


def _dtype(name: str) -> torch.dtype:
    return vars(torch)[name.removeprefix("torch.")]


def _is_record(kind: Any) -> bool:
    named_tuple = isinstance(kind, type) and issubclass(kind, tuple) and hasattr(kind, "_fields")
    return named_tuple or (isinstance(kind, type) and dataclasses.is_dataclass(kind))


def _contents(record: Any) -> Any:
    if isinstance(record, tuple):
        return list(record)
    fields = {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
    # Hugging Face's outputs are dataclasses and dicts at once.
    return fields, dict(record) if isinstance(record, dict) else {}


def _record(module: str, name: str, contents: Any) -> Any:
    """Only of a class that this process has already imported, and without calling its constructor."""
    kind: Any = reduce(
        lambda owner, part: vars(owner).get(part, object), name.split("."), sys.modules.get(module, object)
    )
    if not _is_record(kind):
        raise UsageError(
            f"A message holds a {module}.{name}, which is no named tuple or dataclass on this rank."
        )
    if issubclass(kind, tuple):
        return tuple.__new__(kind, contents)
    record = (dict if issubclass(kind, dict) else object).__new__(kind)
    fields, items = contents
    for key, item in items.items():
        record[key] = item
    for field in dataclasses.fields(kind):
        object.__setattr__(record, field.name, fields[field.name])
    return record

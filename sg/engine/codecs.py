"""Smaller forms in which activations and gradients cross the cuts."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from sg.errors import UsageError, unknown
from sg.partition.paused import RESUME
from sg.partition.submodel import Boundary
from sg.stages.schedule import Key
from sg.trees import TensorSlots, tensors_in

_PAYLOADS = "sg/encoded"


@runtime_checkable
class Codec(Protocol):
    """Both methods must be pure functions, since they may run in different processes."""

    def encode(self, tensor: Tensor) -> Any:
        """Tensors and numbers, in tuples, lists or dicts."""

    def decode(self, payload: Any) -> Tensor:
        """A tensor of the first shape, in any floating-point type."""


class BFloat16:
    def encode(self, tensor: Tensor) -> Tensor:
        return tensor.to(torch.bfloat16)

    def decode(self, payload: Tensor) -> Tensor:
        return payload


class Int8:
    """Rounds to 255 levels, with a scale for each vector along the last axis, or each map of an image."""

    def encode(self, tensor: Tensor) -> tuple[Tensor, Tensor]:
        largest = tensor.abs().amax(list(range(2, tensor.ndim)) or -1 if tensor.ndim != 3 else -1, True)
        scale = (largest.float() / 127).clamp_min(torch.finfo(torch.float32).tiny)
        return (tensor / scale).round().to(torch.int8), scale

    def decode(self, payload: Sequence[Tensor]) -> Tensor:
        levels, scale = payload
        return levels * scale


_NAMED: dict[str, Callable[[], Codec]] = {"bf16": BFloat16, "int8": Int8}


def resolve_codec(codec: str | Codec) -> Codec:
    if isinstance(codec, str):
        if codec not in _NAMED:
            raise unknown("codec", codec, _NAMED)
        return _NAMED[codec]()
    if not isinstance(codec, Codec) or isinstance(codec, type):
        raise UsageError(f"A codec is 'bf16', 'int8' or an object with encode and decode, not {codec!r}.")
    return codec


class Compression:
    """Applies a codec to the sites in messages. Labels, masks and shared weights stay as they are."""

    def __init__(self, codec: Codec, boundaries: Sequence[Boundary]) -> None:
        self._codec, self._boundaries = codec, boundaries

    def encoded(self, writer: int, key: Key, message: Any) -> Any:
        kind, reader, _ = key
        if (kind, reader - writer) not in (("activation", 1), ("gradient", -1)):
            return message
        payloads = []

        def take(tensor: Tensor) -> Tensor:
            is_plain = tensor.layout is torch.strided and tensor.is_floating_point() and tensor.numel()
            payloads.append((self._codec.encode(tensor), tensor.shape) if is_plain else None)
            return tensor.new_empty(0) if is_plain else tensor

        return {"message": self._map_sites(take, key, message), _PAYLOADS: payloads}

    def decoded(self, key: Key, message: Any) -> Any:
        if type(message) is not dict or _PAYLOADS not in message:
            return message
        payloads = iter(message[_PAYLOADS])

        def restore(hole: Tensor) -> Tensor:
            if (entry := next(payloads)) is None:
                return hole
            tensor = self._codec.decode(entry[0])
            if tensor.shape != entry[1]:
                raise UsageError(f"The codec turned a tensor of {entry[1]} into one of {tensor.shape}.")
            return tensor.to(hole.dtype)

        return self._map_sites(restore, key, message["message"])

    def _map_sites(self, function: Callable[[Tensor], Tensor], key: Key, message: Any) -> Any:
        kind, reader, _ = key
        if kind == "gradient":
            if isinstance(message, Tensor):
                return function(message)
            count = len(self._boundaries[reader].sites)
            return [
                function(each) if index < count and each is not None else each
                for index, each in enumerate(message)
            ]
        sites, (value, labels) = self._boundaries[reader - 1].sites, message
        if type(value) is dict and RESUME in value:
            keys = [each for each in value["leaves"][: len(sites)] if not each.startswith("weight/")]
            changed = {each: function(value["tensors"][each]) for each in keys}
            return {**value, "tensors": value["tensors"] | changed}, labels
        slots = TensorSlots(value, [each for each in range(len(tensors_in(value))) if each in sites])
        return slots.fill(list(map(function, slots.tensors))), labels

"""Tensors inside tuples, lists, dicts, dataclasses and Hugging Face outputs."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any, Self

from torch import Tensor

_SEQUENCES = (tuple, list)


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """A copy of `value`, with its types kept, in which `function` has replaced every tensor."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, _SEQUENCES):
        items = [map_tensors(function, item) for item in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    if isinstance(value, Mapping):
        if not isinstance(value, MutableMapping):  # such as a frozendict
            kind: Any = type(value)
            return kind({key: map_tensors(function, item) for key, item in value.items()})
        mapping: Any = copy.copy(value)
        for key, item in value.items():
            mapping[key] = map_tensors(function, item)
        return mapping
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        record = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(record, field.name, map_tensors(function, getattr(value, field.name)))
        return record
    return value


def with_tensors(value: Any, tensors: Iterator[Tensor]) -> Any:
    """A copy of `value` with `tensors` in the places of its own."""
    if type(value) is list and all(type(item) is Tensor for item in value):  # such as gradients
        return list(tensors)
    return map_tensors(lambda _: next(tensors), value)


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors in `value`, in the order that `map_tensors` visits them."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    return [tensor for item in value for tensor in tensors_in(item)] if isinstance(value, _SEQUENCES) else []


def map_messages(function: Callable[[dict[str, Any]], Any], value: Any, key: str) -> Any:
    """`value` with `function` applied to each dict in it that has `key`. Without one, `value` itself."""
    if type(value) is dict and key in value:
        return function(value)
    if type(value) not in (tuple, list, dict):
        return value
    items = list(value.values()) if isinstance(value, dict) else value
    mapped = [map_messages(function, item, key) for item in items]
    if all(new is old for new, old in zip(mapped, items, strict=True)):
        return value
    return dict(zip(value, mapped, strict=True)) if isinstance(value, dict) else type(value)(mapped)


def detached(value: Any) -> Any:
    return map_tensors(Tensor.detach, value)


def call_with(model: Callable[..., Any], inputs: Any) -> Any:
    """Call a model on a batch's inputs: a tuple is its positional arguments, and a dict its keywords."""
    if isinstance(inputs, Mapping):
        return model(**inputs)
    return model(*inputs) if isinstance(inputs, _SEQUENCES) else model(inputs)


class TensorSlots:
    """Some of the tensors in a nested value, and the way to put others in their places."""

    def __init__(self, value: Any, positions: Iterable[int]) -> None:
        self.value = value
        self.positions = tuple(positions)
        every = tensors_in(value)
        self.tensors = [every[position] for position in self.positions]

    @classmethod
    def differentiable(cls, value: Any) -> Self:
        """The tensors that require a gradient or, if none does, all the floating-point ones."""
        every = list(enumerate(tensors_in(value)))
        positions = [position for position, tensor in every if tensor.requires_grad]
        return cls(value, positions or [position for position, tensor in every if tensor.is_floating_point()])

    def fill(self, replacements: Iterable[Tensor]) -> Any:
        if isinstance(self.value, Tensor):
            return next(iter(replacements), self.value)
        chosen = dict(zip(self.positions, replacements, strict=True))
        every = (chosen.get(position, tensor) for position, tensor in enumerate(tensors_in(self.value)))
        return with_tensors(self.value, every)

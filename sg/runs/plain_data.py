"""Plain Python data, copied into a form that `torch.load(weights_only=True)` reads, and back."""

import random
from collections import Counter, OrderedDict, deque
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_SCALARS = (type(None), bool, int, float, str)
_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset, bytes, torch.Size)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}


class NotPlain(Exception):
    pass


def encode(value: Any) -> Any:
    """A scalar as it is, and anything else as a list that begins with its kind."""
    kind = type(value)
    if kind in _SCALARS:
        return value
    if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
        if value.is_meta or value.layout != torch.strided:
            raise NotPlain
        return ["tensor", value.detach().to("cpu", copy=True), value.device.type != "cpu"]
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        content = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
        return ["array", content, value.dtype.str, list(value.shape), isinstance(value, np.generic)]
    if kind in _SEQUENCES.values():
        return [kind.__name__, [encode(item) for item in value]]
    if kind in _MAPPINGS.values():
        return [kind.__name__, [encode(item) for item in value.items()]]
    if kind is deque:
        return ["deque", [encode(item) for item in value], value.maxlen]
    if kind is random.Random:
        return ["Random", encode(value.getstate())]
    if kind is np.random.RandomState:
        return ["RandomState", encode(value.get_state())]
    if kind is np.random.Generator:
        return ["numpy.Generator", encode(value.bit_generator.state)]
    if kind is torch.Generator and value.device.type == "cpu":
        return ["torch.Generator", encode(value.get_state())]
    raise NotPlain


def decode(stored: Any, device: torch.device | str = "cpu", into: Any = None) -> Any:
    """Tensors that were on a GPU go to `device`. `into` is filled if it can be, since others may share it."""
    if not isinstance(stored, list):
        return stored
    kind, content, *details = stored
    if kind == "tensor":
        return content.to(device if details[0] else "cpu", copy=True)
    if kind == "array":
        array = np.frombuffer(content.numpy().tobytes(), details[0]).reshape(details[1]).copy()
        return array[()] if details[2] else array
    if kind in _SEQUENCES or kind in _MAPPINGS or kind == "deque":
        items = [decode(item, device) for item in content]
        value: Any
        if kind in _MAPPINGS:
            value = _MAPPINGS[kind](dict(items))
        else:
            value = deque(items, details[0]) if kind == "deque" else _SEQUENCES[kind](items)
        if type(into) is not type(value) or not hasattr(into, "clear"):
            return value
        into.clear()
        (into.extend if hasattr(into, "extend") else into.update)(value)
        return into
    return _generator(kind, decode(content), into)


def same(first: Any, second: Any) -> bool:
    """Whether two encoded values are equal. NaN equals itself here."""
    if type(first) is not type(second):
        return False
    if isinstance(first, Tensor):
        alike = (first.shape, first.dtype) == (second.shape, second.dtype)
        return alike and bool(((first == second) | ((first != first) & (second != second))).all())
    if isinstance(first, list):
        return len(first) == len(second) and all(map(same, first, second))
    return first == second or (first != first and second != second)


def _generator(kind: str, state: Any, into: Any) -> Any:
    if kind == "Random":
        into = into if isinstance(into, random.Random) else random.Random()
        into.setstate(state)
    elif kind == "numpy.Generator":
        if not isinstance(into, np.random.Generator):
            into = np.random.Generator(getattr(np.random, state["bit_generator"])())
        into.bit_generator.state = state
    else:
        made: Any = np.random.RandomState if kind == "RandomState" else torch.Generator
        into = into if isinstance(into, made) else made()
        into.set_state(state)
    return into

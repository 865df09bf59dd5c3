"""What a model or a loss keeps outside its `state_dict`: counters, temperatures, tensors, generators."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sg.runs.plain_data import NotPlain, decode, encode, same

Values = dict[str, Any]  # an attribute's path -> its encoded value
_OF_EVERY_MODULE = set(vars(nn.Module()))
_OPAQUE = "opaque"


class _Slot(NamedTuple):
    holder: Any
    key: Any
    value: Any


class PlainAttributes:
    """Make it when the roots have just been constructed."""

    def __init__(self, device: torch.device | str, **roots: Any) -> None:
        self._device, self._roots = device, roots
        self._constructed = self.values()
        self.mark_start()

    def mark_start(self) -> None:
        """The objects that are there now will be there on a resume too."""
        self._at_start = self.values()

    def values(self) -> Values:
        return {path: slot.value for path, slot in self._walk()[0].items()}

    def saved(self) -> Values:
        """Scalars that never changed are left out, so that an edit to them shows as changed code."""
        values = self.values()
        tensors = {path: value for path, value in values.items() if _kind(value) in ("tensor", "array")}
        changed = changes(self._constructed, values) | changes(self._at_start, values)
        return tensors | {path: value for path, value in changed.items() if _kind(value) != _OPAQUE}

    def unsaved(self) -> list[str]:
        """The attributes that training has set to something other than plain data."""
        return [path for path, new in changes(self._at_start, self.values()).items() if _kind(new) == _OPAQUE]

    def load(self, saved: Values) -> None:
        self._replace(self._at_start | saved)

    def update(self, values: Values) -> None:
        slots, holders = self._walk()
        for path, value in values.items():
            if _kind(value) == _OPAQUE or (path in slots and same(slots[path].value, value)):
                continue
            parent, _, name = path.rpartition(".")
            if path in slots:
                holder, key, _ = slots[path]
                holder[key] = decode(value, self._device, into=holder[key])
            elif parent in holders:
                holders[parent][name] = decode(value, self._device)

    @contextmanager
    def preserved(self) -> Iterator[None]:
        before = self.values()
        yield
        self._replace(before)

    def _replace(self, values: Values) -> None:
        for path, (holder, key, _) in self._walk()[0].items():
            if path not in values and path.rpartition(".")[0] in values and isinstance(holder, dict):
                del holder[key]
        self.update(values)

    def _walk(self) -> tuple[dict[str, _Slot], dict[str, Any]]:
        slots: dict[str, _Slot] = {}
        holders: dict[str, Any] = {}
        seen: set[int] = set()

        def visit(path: str, holder: Any, key: Any) -> None:
            value = holder[key]
            try:
                slots[path] = _Slot(holder, key, encode(value))
            except (NotPlain, RecursionError):
                name = getattr(value, "__qualname__", None) or type(value).__name__
                slots[path] = _Slot(holder, key, [_OPAQUE, str(name)])
                if id(value) not in seen:
                    seen.add(id(value))
                    enter(path, value)

        def enter(path: str, value: Any) -> None:
            inside = value if isinstance(value, dict | list) else _attributes(value)
            is_module = isinstance(value, nn.Module)
            if is_module:
                for name in value._modules:
                    visit(f"{path}.{name}", value._modules, name)
                for name in value._non_persistent_buffers_set & value._buffers.keys():
                    visit(f"{path}.{name}", value._buffers, name)
                if type(value).get_extra_state is not nn.Module.get_extra_state:
                    return  # it saves its own
            if isinstance(inside, dict):
                holders[path] = inside
            for key in range(len(inside)) if isinstance(inside, list) else list(inside):
                if not (is_module and key in _OF_EVERY_MODULE):
                    visit(f"{path}.{key}", inside, key)

        for name in self._roots:
            visit(name, self._roots, name)
        return slots, holders


def changes(before: Values, after: Values) -> Values:
    return {path: new for path, new in after.items() if path not in before or not same(before[path], new)}


def _kind(value: Any) -> str | None:
    return value[0] if isinstance(value, list) else None


def _attributes(value: Any) -> dict[str, Any]:
    """None for the standard library's loggers, files and functions, which lead to the whole process."""
    kind = type(value)
    is_standard = kind.__module__.partition(".")[0] in sys.stdlib_module_names
    if isinstance(value, type | Tensor) or (is_standard and not kind.__name__.endswith("Namespace")):
        return {}
    return getattr(value, "__dict__", {})

"""The contents of all that some code can reach, at one moment."""

import operator
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sg.python_state.reach import MISSING, PLAIN, Place, Reach, Variable, put

_tensor_form = operator.attrgetter("requires_grad", "_backward_hooks", "shape", "dtype")
_version = operator.attrgetter("_version")
_ITEMS = "[...]"
"""The key under which a list or a set holds its items, and a dict the order of its keys."""
# A model whose forward pass writes to a larger weight is too rare to double the memory of all others for.
_LARGEST_COPIED_WEIGHT = 2**20


class Change(NamedTuple):
    """One key of one place. For a tensor, `before` and `after` are None: its old values are gone."""

    place: Place
    key: Any
    before: Any
    after: Any

    @property
    def attribute(self) -> str:
        """The name by which code would read it."""
        is_own = self.place.attribute in ("", "_modules", "_parameters", "_buffers")
        return (
            self.key if is_own and isinstance(self.key, str) and self.key != _ITEMS else self.place.attribute
        )

    @property
    def name(self) -> str:
        return f"'{self.attribute}'" if self.attribute.isidentifier() else self.attribute or "a container"

    @property
    def identity(self) -> Hashable:
        """Equal for changes of the same thing that different snapshots saw."""
        return self.place.key, self.key

    @property
    def reversible(self) -> bool:
        holder = self.place.holder
        return holder.write is not None if isinstance(holder, Variable) else not isinstance(holder, Tensor)

    def holds(self, value: Any) -> bool:
        return _same(self.key, _contents(self.place.holder).get(self.key, MISSING), value)

    def set(self, value: Any) -> None:
        holder = self.place.holder
        if isinstance(holder, Variable):
            assert holder.write is not None
            holder.write(value)
        elif isinstance(holder, type):
            delattr(holder, self.key) if value is MISSING else setattr(holder, self.key, value)
        elif isinstance(holder, dict) and self.key is not _ITEMS:
            put(holder, self.key, value)
        elif isinstance(holder, dict):
            holder.update({key: holder.pop(key) for key in value if key in holder})
        else:
            holder.clear()
            (holder.update if isinstance(holder, set) else holder.extend)(value)


class PythonState:
    """A snapshot of what each group of roots can reach. Objects are compared by identity."""

    def __init__(
        self, groups: Sequence[Iterable[Any]], stops: Mapping[int, Iterable[Any]] | None = None
    ) -> None:
        reach = Reach(groups, stops or {})
        self.places, self.obstacles, self.names = reach.places, reach.obstacles, reach.names
        places = reach.places.values()
        self._tensor_places = [place for place in places if isinstance(place.holder, Tensor)]
        self._places = [place for place in places if not isinstance(place.holder, Tensor)]
        self.tensors: list[Tensor] = [place.holder for place in self._tensor_places]
        self._versioned = [place for place in self._tensor_places if not place.holder.is_inference()]
        self._versioned_tensors = [place.holder for place in self._versioned]
        self._variables = [place.holder.read for place in self._places if isinstance(place.holder, Variable)]
        self._contents = [_contents(place.holder) for place in self._places]
        self._forms = self._read_forms()
        self._flatten()

    def unchanged(self) -> bool:
        """Quick, and never true by mistake. It leaves out the values in tensors."""
        try:
            return (
                not any(self._empty)
                and list(map(len, self._views)) == self._lengths
                and all(map(operator.is_, self._read_items(), self._items))
                and self._read_forms() == self._forms
            )
        except RuntimeError:  # another thread changed a container while it was read
            return False

    def update(self) -> list[Change]:
        """What has changed, which then becomes the snapshot. New objects are not looked into."""
        if self.unchanged():
            return []
        changes = []
        for index, (place, before) in enumerate(zip(self._places, self._contents, strict=True)):
            if before or isinstance(place.holder, Variable | type) or place.holder:
                after = self._contents[index] = _contents(place.holder)
                changes += _differences(place, before, after)
        before_forms, self._forms = self._forms, self._read_forms()
        for place, *pair in zip(self._tensor_places * 2, before_forms, self._forms, strict=True):
            if pair[0] != pair[1]:
                changes.append(Change(place, None, None, None))
        self._flatten()
        return changes

    def versions(self) -> list[int]:
        return list(map(_version, self._versioned_tensors))

    def written_since(self, versions: list[int]) -> list[Change]:
        """The tensors that were changed in place since `versions` were read."""
        now = self.versions()
        pairs = () if now == versions else zip(self._versioned, versions, now, strict=True)
        return [Change(place, None, None, None) for place, before, after in pairs if before != after]

    def _flatten(self) -> None:
        holders = [place.holder for place in self._places if not isinstance(place.holder, Variable)]
        holders = [vars(holder) if isinstance(holder, type) else holder for holder in holders]
        # Most are a module's tables of hooks, for which this is far quicker.
        self._empty = [holder for holder in holders if not holder]
        self._views = [holder for holder in holders if holder]
        self._views += [holder.values() for holder in self._views if hasattr(holder, "values")]
        # From the copies, so that a change in between cannot go unseen.
        kept = [
            (place.holder, contents)
            for place, contents in zip(self._places, self._contents, strict=True)
            if not isinstance(place.holder, Variable) and contents
        ]
        views = [contents[_ITEMS] for _, contents in kept]
        views += [
            [contents[key] for key in contents[_ITEMS]]
            for each, contents in kept
            if isinstance(each, dict | type)
        ]
        pairs = zip(self._places, self._contents, strict=True)
        values = [contents[None] for place, contents in pairs if isinstance(place.holder, Variable)]
        self._lengths, self._items = list(map(len, views)), [*chain.from_iterable(views), *values]

    def _read_items(self) -> Iterator[Any]:
        return chain(chain.from_iterable(self._views), map(operator.call, self._variables))

    def _read_forms(self) -> list[Any]:
        return [*map(Tensor.data_ptr, self.tensors), *map(_tensor_form, self.tensors)]


def _contents(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, Variable):
        return {None: holder.read()}
    holder = vars(holder) if isinstance(holder, type) else holder
    if not holder:
        return {}
    contents = dict(holder) if hasattr(holder, "values") else None
    return {_ITEMS: list(holder)} if contents is None else {**contents, _ITEMS: list(contents)}


def _same(key: Any, first: Any, second: Any) -> bool:
    if key is _ITEMS:
        first, second = (() if each is MISSING else each for each in (first, second))
        return len(first) == len(second) and all(
            _same(None, *pair) for pair in zip(first, second, strict=True)
        )
    return first is second or (type(first) is type(second) and isinstance(first, PLAIN) and first == second)


def _differences(place: Place, before: dict[Any, Any], after: dict[Any, Any]) -> list[Change]:
    if before.keys() == after.keys() and all(map(_same, before, before.values(), map(after.get, before))):
        return []
    changes = []
    for key in before | after:
        absent = [] if key is _ITEMS else MISSING
        old, new = before.get(key, absent), after.get(key, absent)
        if not _same(key, old, new):
            changes.append(Change(place, key, old, new))
    # A key that came or went has changed the order too.
    return [change for change in changes if change.key is not _ITEMS] or changes


@contextmanager
def kept_python_state(roots: Iterable[Any]) -> Iterator[None]:
    """Afterwards, put back the attributes, containers, variables and tensors that `roots` can reach."""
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
    try:
        yield
    finally:
        for change in state.update():
            if change.reversible:
                change.set(change.before)
        for tensor, data, values in copies:
            if not tensor.is_set_to(data):
                tensor.data = data
            if values is not None and not torch.equal(data, values):
                # Through .data, so that graphs in flight do not see a new version.
                data.resize_as_(values).copy_(values)


def _may_be_written(tensor: Tensor) -> bool:
    return not isinstance(tensor, nn.Parameter) or tensor.numel() <= _LARGEST_COPIED_WEIGHT

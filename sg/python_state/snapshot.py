"""The contents of all that some code can reach, at one moment."""

import operator
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

from torch import Tensor

from sg.python_state.reach import PLAIN, Place, Reach
from sg.python_state.variables import MISSING, Variable

_tensor_form = operator.attrgetter("requires_grad", "_backward_hooks", "shape", "dtype")
_version = operator.attrgetter("_version")
_ITEMS = "[...]"
"""The key under which a list or a set holds its items, and a dict the order of its keys."""


class Change(NamedTuple):
    """One key of one place. For a tensor, `before` and `after` are None: its old values are gone."""

    place: Place
    key: Any
    before: Any
    after: Any
    orders: tuple[Sequence[Any], Sequence[Any]] = (), ()
    """A dict's keys before and after."""

    @property
    def attribute(self) -> str:
        """The name by which code would read it."""
        is_named = self.place.has_attributes and isinstance(self.key, str) and self.key is not _ITEMS
        return self.key if is_named else self.place.attribute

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

    def set(self, value: Any) -> None:
        """To `before` or `after`. It bypasses a subclass's own methods, which may refuse or do more."""
        holder = self.place.holder
        if isinstance(holder, Variable):
            assert holder.write is not None
            holder.write(value)
        elif isinstance(holder, type):
            if self.key is not _ITEMS:
                delattr(holder, self.key) if value is MISSING else setattr(holder, self.key, value)
        elif isinstance(holder, dict):
            base: Any = _base(holder)
            if value is MISSING:
                base.pop(holder, self.key, None)
            elif self.key is not _ITEMS:
                base.__setitem__(holder, self.key, value)
            order = self.orders[value is not self.before]
            if len(order) == len(holder) and not all(map(operator.is_, order, base.keys(holder))):
                for key in filter(base.keys(holder).__contains__, order):
                    base.__setitem__(holder, key, base.pop(holder, key))
        else:
            base = _base(holder)
            base.clear(holder)
            (base.update if base is set else base.extend)(holder, value)


class PythonState:
    """A snapshot of what each group of roots can reach. Objects are compared by identity."""

    def __init__(
        self, groups: Sequence[Iterable[Any]], stops: Mapping[int, Iterable[Any]] | None = None
    ) -> None:
        reach = Reach(groups, stops or {})
        self.places, self.obstacles, self.mentions = reach.places, reach.obstacles, reach.mentions
        self.trusts_a_library, self.followed = reach.trusts_a_library, reach.followed
        places = reach.places.values()
        self._tensor_places = [place for place in places if isinstance(place.holder, Tensor)]
        self.tensors: list[Tensor] = [place.holder for place in self._tensor_places]
        self._versioned = [place for place in self._tensor_places if not place.holder.is_inference()]
        self._versioned_tensors = [place.holder for place in self._versioned]
        self._variables = [place for place in places if isinstance(place.holder, Variable)]
        self._readers = [place.holder.read for place in self._variables]
        self._values = list(map(operator.call, self._readers))
        self._containers = [_Copy(each) for each in places if not isinstance(each.holder, Tensor | Variable)]
        self._addresses, self._forms = self._read_addresses(), self._read_forms()
        self._flatten()

    def unchanged(self) -> bool:
        """Quick, and never true by mistake. It leaves out the values in tensors."""
        return (
            not any(self._empty)
            and _are_current(self._views, self._lengths, self._items)
            and all(map(operator.is_, map(operator.call, self._readers), self._values))
            and self._read_addresses() == self._addresses
            and self._read_forms() == self._forms
        )

    def update(self) -> list[Change]:
        """What has changed, which then becomes the snapshot. New objects are not looked into."""
        if self.unchanged():
            return []
        copies = self._containers if any(self._empty) else self._filled
        changes = [change for copy in copies for change in copy.update()]
        values, self._values = self._values, list(map(operator.call, self._readers))
        for place, before, after in zip(self._variables, values, self._values, strict=True):
            if not _same(before, after):
                changes.append(Change(place, None, before, after))
        forms = zip(self._addresses, self._forms, strict=True)
        self._addresses, self._forms = self._read_addresses(), self._read_forms()
        for place, form, *now in zip(self._tensor_places, forms, self._addresses, self._forms, strict=True):
            if form != tuple(now):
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
        # Most are a module's tables of hooks, for which this is far quicker.
        self._empty = [copy.views[0] for copy in self._containers if not copy.items]
        self._filled = [copy for copy in self._containers if copy.items]
        self._views = list(chain.from_iterable(copy.views for copy in self._filled))
        self._lengths = list(chain.from_iterable(copy.lengths for copy in self._filled))
        self._items = list(chain.from_iterable(copy.items for copy in self._filled))

    def _read_addresses(self) -> list[int]:
        return list(map(Tensor.data_ptr, self.tensors))

    def _read_forms(self) -> list[Any]:
        return list(map(_tensor_form, self.tensors))


class _Copy:
    """A container's items, or a mapping's keys and then its values."""

    __slots__ = ("_place", "items", "lengths", "views")

    def __init__(self, place: Place) -> None:
        self._place, holder = place, place.holder
        self.views: list[Any]
        if isinstance(holder, type):
            self.views = [vars(holder).keys(), vars(holder).values()]
        elif isinstance(holder, dict):
            self.views = [_base(holder).keys(holder), _base(holder).values(holder)]
        else:
            self.views = [holder]
        self._read()

    def update(self) -> list[Change]:
        if _are_current(self.views, self.lengths, self.items):
            return []
        before, place = self.items, self._place
        self._read()
        if len(self.views) == 1:
            return [] if _same_items(before, self.items) else [Change(place, _ITEMS, before, self.items)]
        old, new = _as_dict(before), _as_dict(self.items)
        orders = list(old), list(new)
        pairs = ((key, old.get(key, MISSING), new.get(key, MISSING)) for key in old | new)
        changes = [Change(place, key, a, b, orders) for key, a, b in pairs if a is not b and not _same(a, b)]
        return changes or ([] if _same_items(*orders) else [Change(place, _ITEMS, *orders, orders)])

    def _read(self) -> None:
        # In one call, during which no other thread runs.
        self.items = list(chain.from_iterable(self.views))
        self.lengths = [len(self.items) // len(self.views)] * len(self.views)


def _are_current(views: list[Any], lengths: list[int], items: list[Any]) -> bool:
    try:
        return list(map(len, views)) == lengths and all(map(operator.is_, chain.from_iterable(views), items))
    except RuntimeError:  # another thread changed a container while it was read
        return False


def _base(container: Any) -> Any:
    kind: type = type(container)
    return _base_of(kind)


@lru_cache(maxsize=256)
def _base_of(kind: Any) -> Any:
    return next(base for base in (OrderedDict, dict, list, set, deque) if issubclass(kind, base))


def _as_dict(keys_and_values: list[Any]) -> dict[Any, Any]:
    count = len(keys_and_values) // 2
    return dict(zip(keys_and_values[:count], keys_and_values[count:], strict=True))


def _same(first: Any, second: Any) -> bool:
    return first is second or (type(first) is type(second) and isinstance(first, PLAIN) and first == second)


def _same_items(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(map(_same, first, second))

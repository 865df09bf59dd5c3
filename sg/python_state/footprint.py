"""Estimates which objects some code uses, without running it."""

import gc
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable
from itertools import islice
from types import FrameType, FunctionType, GeneratorType, ModuleType
from typing import Any

from torch import Tensor, nn

from sg.python_state.reach import PLAIN, Place
from sg.python_state.source import Mentions, is_users, package, read_bytecode
from sg.python_state.variables import in_cell

# A data set's samples are alike, so the first few stand for all.
_MAX_ITEMS, _MAX_OBJECTS = 64, 20_000
_CALLED_WITHOUT_NAME = ("__call__", "__iter__", "__next__", "__getitem__", "__getitems__")


class Footprint:
    """Unlike `Reach`, it sees through iterators, and follows an attribute of the user's objects only if the
    user's code names it: a trainer's loader has `self`, but does not for that reason use `self.model`.
    """

    def __init__(self, roots: Iterable[Any]) -> None:
        self.keys: set[Hashable] = set()
        """As a `Place` has them."""
        self.modules: list[nn.Module] = []
        """They are not entered."""
        self.mentions = Mentions(set(_CALLED_WITHOUT_NAME))
        self._unnamed: dict[str, list[Any]] = defaultdict(list)
        self._pending, self._seen = deque(roots), dict[int, Any]()
        while self._pending and len(self._seen) < _MAX_OBJECTS:
            value = self._pending.popleft()
            if type(value) not in (*PLAIN, *weakref.ProxyTypes, FrameType) and id(value) not in self._seen:
                self._seen[id(value)] = value
                self._enter(value)
        self.keys.update(self._seen)

    def writes(self, place: Place) -> bool:
        return place.key in self.keys and place.written_by(self.mentions) is not None

    def _enter(self, value: Any) -> None:
        kind = type(value)
        if isinstance(value, Tensor):
            return
        if isinstance(value, nn.Module):
            self.modules.append(value)
        elif isinstance(value, FunctionType):
            self._code(value.__code__, value.__globals__)
            self._pending += value.__defaults__ or ()
            for cell in value.__closure__ or ():
                self.keys.add(id(cell))
                self._pending.append(in_cell(cell).read())
        elif isinstance(value, GeneratorType):
            if value.gi_frame is not None:
                self._code(value.gi_code, value.gi_frame.f_globals)
            self._pending += gc.get_referents(value)
        elif isinstance(value, type):
            for base in value.__mro__:
                self._attributes(vars(base) if is_users(base.__module__) else {})
        elif isinstance(value, ModuleType):
            self._attributes(vars(value) if is_users(value.__name__) else {})
        elif kind in (dict, list, tuple, set, deque):
            self._pending += list(islice(value.values() if kind is dict else value, _MAX_ITEMS))
        elif kind.__dictoffset__ and (is_users(kind.__module__) or package(kind.__module__) == "sg"):
            self._attributes(vars(value))
            self._pending.append(kind)
        else:
            if kind.__dictoffset__:
                self._pending.append(vars(value))
            self._pending += gc.get_referents(value)[:_MAX_ITEMS]

    def _code(self, code: Any, scope: dict[str, Any]) -> None:
        if is_users(scope.get("__name__")):
            mentions, used_globals, _ = read_bytecode(code)
            self.mentions.add(mentions)
            self.keys.update((id(scope), name) for name in used_globals)
            self._pending += map(scope.get, used_globals)
            for name in mentions.names:
                self._pending += self._unnamed.pop(name, ())

    def _attributes(self, attributes: Any) -> None:
        self._seen[id(attributes)] = attributes
        for name, value in list(attributes.items()):
            (self._pending if name in self.mentions.names else self._unnamed[name]).append(value)


def of_other_threads() -> Footprint:
    """Such as a logger's or a prefetcher's, whose changes come at any time."""
    threads = [each for each in threading.enumerate() if each is not threading.current_thread()]
    return Footprint([type(each).run, each] for each in threads if not each.name.startswith("sg-"))

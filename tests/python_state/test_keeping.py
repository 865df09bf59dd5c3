"""A trial leaves the user's objects as it found them."""

import queue
import threading
import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from types import MappingProxyType, SimpleNamespace

import pytest
import torch

from sg.python_state import kept_python_state


class AppendOnly(dict):
    def pop(self, *_):
        raise TypeError

    update = __delitem__ = pop


CHANGES = [
    (defaultdict(list, a=[1]), lambda each: (each["a"].append(2), each["b"])),
    (Counter(a=2, b=1), lambda each: each.update(a=each.pop("a"), c=1)),
    (OrderedDict(a=1, b=2, c=3), lambda each: (each.move_to_end("a"), each.update(b=5))),
    ({"a": 1, "b": 2, "c": 3}, lambda each: (each.pop("a"), each.pop("b"), each.update(d=4))),
    (AppendOnly(a=1), lambda each: each.setdefault("b", 2)),
    (deque([1, 2], maxlen=2), lambda each: each.append(3)),
    ({1, 2}, lambda each: each.clear()),
    ([], lambda each: each.append(1)),
]


@pytest.mark.parametrize(("container", "change"), CHANGES)
def test_a_container_gets_back_its_items_in_their_order(container, change):
    before = repr(container)
    with kept_python_state([container]):
        change(container)
        assert repr(container) != before
    assert repr(container) == before


def test_slots_that_were_private_or_empty():
    class Slots:
        __slots__ = ("__count", "cache")

    slots = Slots()
    slots._Slots__count = 0
    with kept_python_state([slots]):
        slots._Slots__count, slots.cache = 1, 2
    assert (slots._Slots__count, hasattr(slots, "cache")) == (0, False)


def test_what_cannot_be_written_is_left_alone():
    with torch.inference_mode():
        inference = torch.ones(2)
    counts = torch.tensor([torch.nan, 0])
    odd = [torch.tensor(torch.nan).expand(3), inference, MappingProxyType({"a": 1}), weakref.proxy(set())]
    with kept_python_state([odd, counts]):
        counts += 1
    assert counts[0].isnan() and counts[1] == 0


def test_another_threads_work_is_not_undone():
    state, orders = SimpleNamespace(written=[], calls=0), queue.SimpleQueue()
    thread = threading.Thread(target=lambda: state.written.append(orders.get()))
    thread.start()
    with kept_python_state([state]):
        state.calls += 1
        orders.put("row")
        thread.join()
    assert (state.written, state.calls) == (["row"], 0)

"""Checks, as a step runs, that a trusted library calls no code that the snapshot has not looked into."""

import gc
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from sg.python_state.generators import generator_state
from sg.python_state.snapshot import PythonState
from sg.python_state.source import needs_watching

_DATACLASS_CONSTRUCTOR = "__create_fn__.<locals>.__init__"


class _Collector:
    """The garbage collector runs other objects' finalisers, which would look like the step's own calls."""

    def __init__(self) -> None:
        self._lock, self._pauses, self._was_on = threading.Lock(), 0, False

    @contextmanager
    def paused(self) -> Iterator[None]:
        with self._lock:
            self._was_on = self._was_on if self._pauses else gc.isenabled()
            self._pauses += 1
            gc.disable()
        try:
            yield
        finally:
            with self._lock:
                self._pauses -= 1
                if self._was_on and not self._pauses:
                    gc.enable()


_COLLECTOR = _Collector()


@contextmanager
def checked_calls(state: PythonState, refuse: Callable[[str], None]) -> Iterator[None]:
    """`refuse` is told why the code inside may not repeat, although `state` stays the same."""
    if not state.trusts_a_library:
        yield
        return
    if sys.getprofile() is not None:
        refuse("a profiler hides what its library calls")
        yield
        return

    def on_call(frame: FrameType, event: str, _: Any) -> None:
        code, module = frame.f_code, frame.f_globals.get("__name__")
        if event != "call" or code in state.followed or not needs_watching(module):
            return
        # These constructors are generated, and the snapshot passes over them.
        if code.co_qualname != _DATACLASS_CONSTRUCTOR and not str(module).startswith("namedtuple_"):
            refuse(f"a library calls {code.co_qualname}, which cannot be watched")

    before = generator_state()
    with _COLLECTOR.paused():
        sys.setprofile(on_call)
        try:
            yield
        finally:
            sys.setprofile(None)
    if generator_state() != before:
        refuse("it draws from the generator of Python or NumPy")


@contextmanager
def calls_unchecked() -> Iterator[None]:
    """For a stretch inside `checked_calls` that will run again in every step."""
    check = sys.getprofile()
    is_ours = getattr(check, "__module__", None) == __name__
    if is_ours:
        sys.setprofile(None)
    try:
        yield
    finally:
        if is_ours:
            sys.setprofile(check)

"""Takes over the calls of some modules, outside all of their hooks, and those of autograd.Functions."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import BuiltinMethodType, MethodType
from typing import Any

from torch import nn
from torch.autograd import Function

from sg import torch_internals
from sg.python_state import PythonState

_BASE: Any = Function.__base__


class Interceptor:
    """Is called in place of a module. `inner` is the module's own call, with its hooks."""

    inner: Callable[..., Any]


@contextmanager
def intercepting(interceptors: Mapping[nn.Module, Any]) -> Iterator[None]:
    """Copies and pickles of the modules are not affected."""
    slot = torch_internals.CALL_OVERRIDE
    before = {module: vars(module).get(slot) for module in interceptors}
    for module, interceptor in interceptors.items():
        inner = before[module] or torch_internals.plain_call(module)
        # An equal bound method would be a new object, which the guard would take for a change.
        if getattr(interceptor, "inner", None) != inner:
            interceptor.inner = inner
        vars(module)[slot] = interceptor
    try:
        yield
    finally:
        for module, override in before.items():
            if vars(module).get(slot) is not interceptors[module]:
                continue  # it was compiled meanwhile
            if override is None:
                del vars(module)[slot]
            else:
                vars(module)[slot] = override


class FunctionInterception:
    """Inside, `call(apply, *args)` stands for each autograd.Function's `apply`, which no mode sees.

    That holds in all threads, until the last one has left. See also `rebind_function_calls`.
    """

    def __init__(self, call: Callable[..., Any]) -> None:
        # Where Function.apply is Python, it hands over to its base class, also through a name bound to it.
        self._holder: Any = _BASE if isinstance(vars(Function)["apply"], classmethod) else Function
        self._original = vars(self._holder).get("apply")
        self._call, self._users, self._lock = call, 0, threading.Lock()

    def __enter__(self) -> None:
        def apply(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
            return self._call(super(_BASE, kind).apply, *args, **kwargs)  # type: ignore[misc]

        with self._lock:
            self._users += 1
            self._holder.apply = classmethod(apply)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                del self._holder.apply
                if self._original is not None:
                    self._holder.apply = self._original


def rebind_function_calls(model: nn.Module) -> None:
    """A name such as `round_ste = Round.apply` leads straight into C. Make each call look `apply` up."""
    for place in PythonState([[model]]).places.values():
        for key, value in place.contents():
            kind = value.__self__ if type(value) is BuiltinMethodType and value.__name__ == "apply" else None
            if isinstance(kind, type) and issubclass(kind, Function):
                place.put(key, MethodType(apply, kind))


def apply(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Under this name, a method made from it pickles as the original does."""
    return vars(Function)["apply"].__get__(None, kind)(*args, **kwargs)

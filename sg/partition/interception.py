"""Takes over the calls of some modules, outside all of their hooks, and those of autograd.Functions."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from sg import torch_internals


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

    That holds in all threads, until the last one has left.
    """

    def __init__(self, call: Callable[..., Any]) -> None:
        # Function.apply hands over to this class, so a name that was bound to it long ago is covered too.
        self._base: Any = torch.autograd.Function.__base__
        self._call, self._users, self._lock = call, 0, threading.Lock()

    def __enter__(self) -> None:
        def apply(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
            return self._call(super(self._base, kind).apply, *args, **kwargs)  # type: ignore[misc]

        with self._lock:
            self._users += 1
            self._base.apply = classmethod(apply)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                del self._base.apply

"""Takes over the calls of some modules, outside all of their hooks."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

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

"""Replays the work of one of sg's own predictors, which on small tensors is mostly Python."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sg import torch_internals
from sg.python_state import PythonState
from sg.python_state.reach import Unwatched
from sg.replay.forms import form, in_function_mode, surroundings
from sg.replay.script import Script, scripted_for
from sg.replay.watch import HiddenReads, KernelWatch, Name, identity, storage
from sg.trees import map_tensors, tensors_in, with_tensors

PATIENCE = 4
"""How often arguments of one form must come before they are recorded. It doubles when the module changes."""
_MAX_FORMS = 64
_EMPTY = Tensor()


@dataclass
class _Graph:
    script: Script
    held: dict[Name, Tensor]
    arguments: list[Name]
    results: list[Name]
    shell: Any
    """The result, with empty tensors."""

    def __call__(self, tensors: Sequence[Tensor]) -> Any:
        function, takes, gives = self.script
        values = self.held | dict(zip(self.arguments, tensors, strict=True))
        values.update(zip(gives, function(*map(values.__getitem__, takes)), strict=True))
        return with_tensors(self.shell, map(values.__getitem__, self.results))


class ModuleCalls(Unwatched):
    """The graphs of one module. A copy starts with none."""

    def __init__(self) -> None:
        self.replayed, self._patience = 0, PATIENCE
        self._state: PythonState | None = None
        self._seen: dict[Hashable, int] = {}
        self._graphs: dict[Hashable, _Graph | None] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def run(self, function: Callable[[], Any], module: nn.Module, arguments: Any, settings: Hashable) -> Any:
        """`function()`, bit for bit. It must change nothing, and return tensors that have no graph.

        It may depend on `module`, on `arguments` and on whatever `settings` tells apart.
        """
        tensors = tensors_in(arguments)
        if not all(type(each) is Tensor and each.is_cpu for each in tensors) or in_function_mode():
            return function()
        if self._state is not None and not self._state.unchanged():
            self._state, self._seen, self._graphs, self._patience = None, {}, {}, 2 * self._patience
        key = settings, module, form(arguments), surroundings()
        if graph := self._graphs.get(key):
            try:
                result = graph(tensors)
            except RuntimeError:  # such as a label out of range, for which the function has its own message
                return function()
            self.replayed += 1
            return result
        if len(self._seen) >= 16 * _MAX_FORMS:
            self._seen.clear()
        self._seen[key] = self._seen.get(key, 0) + 1
        if key in self._graphs or self._seen[key] <= self._patience or len(self._graphs) >= _MAX_FORMS:
            return function()
        self._state = state = self._state or PythonState([[module]])
        self._graphs[key] = None
        if state.obstacles or not runs_only_known_code(module):
            return function()
        result, self._graphs[key] = _recorded(function, tensors, state)
        return result


def runs_only_known_code(module: nn.Module) -> bool:
    """Anyone else's code might count its calls or read the time."""
    return not (
        torch_internals.CPU_GRAPHS.obstacle
        or torch_internals.has_global_call_hooks()
        or torch.is_anomaly_enabled()
        or any(each._backward_hooks for each in module.parameters())
        or not all(map(_is_known, module.modules()))
    )


def _is_known(module: nn.Module) -> bool:
    kind, attributes = type(module), vars(module)
    homes = kind.__module__, kind.forward.__module__
    has_hooks = any(
        table for name, table in attributes.items() if name.endswith("_hooks") and "ward_" in name
    )
    is_ours = all(home.startswith(("sg.predictors.", "torch.nn.modules.")) for home in homes)
    holds_code = any(map(callable, attributes.values())) and kind.__module__.startswith("torch")
    return is_ours and not (
        has_hooks or holds_code or "forward" in attributes or torch_internals.is_opaque(module)
    )


def _recorded(
    function: Callable[[], Any], tensors: Sequence[Tensor], state: PythonState
) -> tuple[Any, _Graph | None]:
    held = {Name(f"held {index}"): each for index, each in enumerate(state.tensors)}
    watch = KernelWatch(0, {identity(each): name for name, each in held.items()})
    graph = None
    with watch.noting():
        names = list(map(watch.assign_id, tensors))
        own = set(map(storage, tensors))
        if len(own) < len(tensors) or not own.isdisjoint(map(storage, state.tensors)):
            watch.refuse("the graph could not tell two tensors apart that now share memory")
    with HiddenReads(watch), watch:
        result = function()
    with watch.noting():
        results = watch.named(tensors_in(result))
        if not watch.obstacle and (script := scripted_for(watch.calls, set(results))):
            graph = _Graph(script, held, names, results, map_tensors(lambda _: _EMPTY, result))
    return result, graph

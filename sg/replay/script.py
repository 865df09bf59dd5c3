"""Turns recorded kernels into a function that PyTorch's C++ interpreter runs without the GIL."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sg import torch_internals
from sg.replay.watch import Call, Constant, Name

_MEMORY_FORMATS = [
    torch.contiguous_format,
    torch.preserve_format,
    torch.channels_last,
    torch.channels_last_3d,
]


def names_in(value: Any) -> Iterator[Name]:
    if isinstance(value, Name):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from names_in(item)


def scripted(
    calls: Sequence[Call], takes: Sequence[Name], gives: Sequence[Name]
) -> Callable[..., Sequence[Tensor]]:
    graph = torch_internals.ScriptGraph()
    values = {name: graph.input() for name in takes}

    def operand(value: Any, kind: Any) -> Any:
        if isinstance(value, Name):
            return values[value]
        if isinstance(value, list | tuple):
            return graph.pack([operand(item, None) for item in value], kind)
        if isinstance(value, Constant):
            value = torch.tensor(value.value, dtype=torch.float64, device="cpu").to(value.dtype)
        if isinstance(value, torch.memory_format):
            value = _MEMORY_FORMATS.index(value)
        return graph.constant(value)

    for kernel, arguments, results in calls:
        pairs = zip(arguments, kernel._schema.arguments, strict=True)
        outputs = graph.call(kernel, [operand(value, each.type) for value, each in pairs])
        for result, output in zip(results, outputs, strict=True):
            if isinstance(result, list | tuple):
                values |= zip(result, graph.unpack(output, len(result)), strict=True)
            else:
                values[result] = output
    return graph.function([values[name] for name in gives])


class Script(NamedTuple):
    function: Callable[..., Sequence[Tensor]]
    takes: list[Name]
    gives: list[Name]


def scripted_for(recorded: Sequence[Call], live: set[Name]) -> Script | None:
    """None if it would do nothing. `live` changes from what is wanted after it to what is wanted before."""
    after, gives = set(live), []
    calls: list[Call] = []
    for call in reversed(recorded):
        results = list(names_in(call.results))
        if live.isdisjoint(results):
            if call.kernel.is_view:
                continue
            if not call.kernel._schema.is_mutable:
                # So that the interpreter cannot skip it: it may update statistics or move the generator.
                gives += results[:1]
        gives += after.intersection(results)
        live.difference_update(results)
        live.update(names_in(call.arguments))
        calls.append(call)
    if not calls:
        return None
    takes = list(live.intersection(names_in([call.arguments for call in calls])))
    return Script(scripted(calls[::-1], takes, gives), takes, gives)

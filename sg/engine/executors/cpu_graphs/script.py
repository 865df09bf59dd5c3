"""Turns recorded kernels into a function that PyTorch's C++ interpreter runs without the GIL."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from sg import torch_internals
from sg.engine.executors.cpu_graphs.recording import Call, Constant, Name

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

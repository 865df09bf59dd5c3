"""Splits a model into one module for each stage. The pieces share the model's parameters."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sg.engine.tracing import export_pieces, symbolic_pieces
from sg.errors import UsageError
from sg.injection.probe import fresh_copy, untouched
from sg.trees import call_with, tensors_in


class Chain(nn.Sequential):
    """A Sequential whose first module may take any arguments."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        modules = iter(self)
        value = next(modules)(*args, **kwargs)
        for module in modules:
            value = module(value)
        return value


def split(model: nn.Module, cuts: Sequence[str], example: Any) -> list[nn.Module]:
    """The first piece takes the model's arguments, and each later one the output of the piece before."""
    if not cuts:
        return [model]
    if pieces := _sequential_pieces(model, cuts):
        return pieces
    expected = _outcome(model, [model], example)
    reasons = []
    for name, trace in (("torch.fx", symbolic_pieces), ("torch.export", export_pieces)):
        try:
            with untouched(model, training=True):
                pieces = trace(model, cuts, example)
            # A tracer can silently take another branch than real tensors do.
            torch.testing.assert_close(_outcome(model, pieces, example), expected, rtol=1e-4, atol=1e-5)
        except Exception as error:
            reasons.append(f"{name}: {str(error).strip().partition(chr(10))[0][:200]}")
        else:
            return pieces
    raise UsageError(
        f"Could not split the model by tracing ({'; '.join(reasons)}). "
        "Give the engine a list of stages in place of the model."
    )


def _outcome(model: nn.Module, pieces: Sequence[nn.Module], example: Any) -> list[Tensor]:
    with untouched(model, training=True):
        output = call_with(Chain(*pieces), fresh_copy(example))
        return [tensor.detach().clone() for tensor in (*tensors_in(output), *model.buffers())]


def _sequential_pieces(model: nn.Module, cuts: Sequence[str]) -> list[nn.Module]:
    """The pieces if every cut lies in nested Sequentials, else none."""
    groups: list[list[nn.Module]] = [[]]
    for step in _unrolled(model, "", cuts):
        if step is None:
            groups.append([])
        else:
            groups[-1].append(step)
    if len(groups) != len(cuts) + 1:
        return []
    return [Chain(*group) if len(group) > 1 else (group or [nn.Identity()])[0] for group in groups]


def _unrolled(module: nn.Module, name: str, cuts: Sequence[str]) -> Iterator[nn.Module | None]:
    """The modules in the order that they run, with None at each cut."""
    prefix = f"{name}." if name else ""
    plain = type(module).forward in (nn.Sequential.forward, Chain.forward)
    hooked = module._forward_hooks or module._forward_pre_hooks
    if plain and not hooked and any(cut.startswith(prefix) for cut in cuts):
        # Not named_children, which drops a module that is listed twice.
        for key, child in module._modules.items():
            assert child is not None
            yield from _unrolled(child, prefix + key, cuts)
    else:
        yield module
    if name in cuts:
        yield None

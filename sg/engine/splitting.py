"""Splits a model into one module for each stage. The pieces share the model's parameters."""

import random
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sg.engine.tracing import export_pieces, symbolic_pieces
from sg.errors import UsageError
from sg.partition.probe import fresh_copy, untouched, watching, whole_graph
from sg.trees import call_with, map_tensors, tensors_in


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
    # As in the engine, an in-place operation after a cut does not reach the stage before it.
    with watching({cut: model.get_submodule(cut) for cut in cuts}, lambda _, output: _cloned(output)):
        expected = _outcome(model, [model], example)
    reasons = []
    for name, trace in (("torch.fx", symbolic_pieces), ("torch.export", export_pieces)):
        try:
            with untouched(model, training=True):
                pieces = trace(model, cuts, example)
            _require_same(_outcome(model, pieces, example), expected)
        except Exception as error:
            reasons.append(f"{name}: {str(error).strip().partition(chr(10))[0][:200]}")
        else:
            return pieces
    raise UsageError(
        f"Could not split the model by tracing ({'; '.join(reasons)}). "
        "Give the engine a list of stages in place of the model."
    )


def _cloned(value: Any) -> Any:
    return map_tensors(Tensor.clone, value)


class _Outcome(NamedTuple):
    values: list[Tensor]
    gradients: list[Tensor | None]
    next_draws: tuple[float, float]


def _outcome(model: nn.Module, pieces: Sequence[nn.Module], example: Any) -> _Outcome:
    """One forward and backward pass, from the same random state each time."""
    python_state = random.getstate()
    with untouched(model, training=True), whole_graph(), torch.enable_grad():
        try:
            output = call_with(pieces[0], fresh_copy(example))
            for piece in pieces[1:]:
                # A stage that overwrites its input gets copies, which no longer alias each other.
                output = piece(_cloned(output))
            next_draws = torch.rand(()).item(), random.random()
        finally:
            random.setstate(python_state)
        values = [tensor.detach().clone() for tensor in (*tensors_in(output), *model.buffers())]
        roots = [tensor for tensor in tensors_in(output) if tensor.requires_grad]
        weights = [each for each in model.parameters() if each.requires_grad]
        seeds = [torch.randn(root.shape).to(root) for root in roots]
        found = torch.autograd.grad(roots, weights, seeds, allow_unused=True) if roots and weights else ()
    return _Outcome(values, [None if each is None else each.to_dense() for each in found], next_draws)


def _require_same(traced: _Outcome, real: _Outcome) -> None:
    """Tracers silently take other branches, fix random numbers, and drop no_grad and custom backwards."""
    if traced.next_draws != real.next_draws:
        raise UsageError("a random number would become a constant")
    torch.testing.assert_close(traced.values, real.values, rtol=1e-4, atol=1e-5)
    sizes = [
        each.abs().max().item() * max(1e-4, torch.finfo(each.dtype).eps)
        for each in real.gradients
        if each is not None and each.numel()
    ]
    try:
        torch.testing.assert_close(traced.gradients, real.gradients, rtol=0, atol=max(sizes, default=0))
    except (AssertionError, TypeError):
        raise UsageError("the graph's gradients differ from the model's") from None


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

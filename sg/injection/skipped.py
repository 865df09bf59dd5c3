"""Injects at the place of a cut whose layer was skipped, as LayerDrop does.

A skipped layer of a `ModuleList` passes its input on, so the cut's activation is whatever goes down the list
at that point. Hooks note those tensors, and once the pass is over the injector is attached to the right one.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from sg.partition.crossings import ancestors
from sg.partition.probe import fresh_copy, trainable, untouched, whole_graph
from sg.trees import call_with, tensors_in


class Place(NamedTuple):
    """One of the floating-point tensors that a module takes or returns."""

    module: str
    is_output: bool
    position: int = 0


Note = Callable[[Place, Any], None]


def stand_ins(model: nn.Module, cuts: Sequence[str], example: Any) -> dict[str, list[Place]]:
    """For each cut after a layer of a list, where its activation may be if it is skipped, best first."""
    lists = {cut: _layers_beside(model, cut) for cut in cuts}
    if not any(lists.values()):
        return {}
    seen = _trial(model, example)
    found = {}
    for cut, layers in lists.items():
        if layers and _is_chain(layers, seen):
            later, earlier = layers[layers.index(cut) + 1 :], layers[: layers.index(cut)]
            found[cut] = [
                *(Place(name, is_output=False) for name in later[:1]),
                *(Place(name, is_output=True) for name in reversed(earlier)),
                *(Place(name, is_output=False) for name in later[1:]),
                *_ends_of(layers, seen),
            ]
    return found


def watch(model: nn.Module, place: Place, note: Note) -> RemovableHandle:
    module, hook = model.get_submodule(place.module), _Watch(place, note)
    if place.is_output:
        return module.register_forward_hook(hook)
    return module.register_forward_pre_hook(hook, with_kwargs=True)


class _Watch:
    def __init__(self, place: Place, note: Note) -> None:
        self.place, self.note = place, note

    def __call__(self, module: nn.Module, args: Any, last: Any) -> None:
        # A layer that is compiled as one graph must stay one.
        if not torch.compiler.is_compiling():
            self.note(self.place, last if self.place.is_output else (args, last))


def floating(value: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in(value) if tensor.is_floating_point()]


def _layers_beside(model: nn.Module, cut: str) -> list[str]:
    path = cut.rpartition(".")[0]
    parent = model.get_submodule(path)
    if not isinstance(parent, nn.ModuleList):
        return []
    layers = [f"{path}.{name}".lstrip(".") for name, _ in parent.named_children()]
    return layers if cut in layers else []


def _trial(model: nn.Module, example: Any) -> dict[Place, Tensor]:
    """What each module that runs once takes and returns."""
    seen: dict[Place, Tensor] = {}
    calls: Counter[str] = Counter()

    def note(place: Place, value: Any) -> None:
        calls[place.module] += place.is_output
        seen.update({place._replace(position=index): each for index, each in enumerate(floating(value))})

    with ExitStack() as hooks, untouched(model, training=False), whole_graph(), trainable(model.parameters()):
        for name, _ in model.named_modules():
            with suppress(RuntimeError):  # a scripted module takes no hooks
                for is_output in (False, True):
                    hooks.enter_context(watch(model, Place(name, is_output), note))
        call_with(model, fresh_copy(example))
    return {place: tensor for place, tensor in seen.items() if calls[place.module] == 1}


def _is_chain(layers: Sequence[str], seen: dict[Place, Tensor]) -> bool:
    """Whether each layer works on the output of the one before, unlike heads or towers side by side."""
    for before, after in pairwise(layers):
        given, taken = seen.get(Place(before, is_output=True)), seen.get(Place(after, is_output=False))
        if given is None or taken is None or taken.grad_fn is None:
            return False
        if given.grad_fn not in ancestors(taken.grad_fn):
            return False
    return True


def _ends_of(layers: Sequence[str], seen: dict[Place, Tensor]) -> Iterator[Place]:
    """A place outside the list that holds its input or its output, for a pass that skips every layer."""
    ends = seen.get(Place(layers[0], is_output=False)), seen.get(Place(layers[-1], is_output=True))
    inside = tuple(f"{name}." for name in layers)
    for place, tensor in seen.items():
        if any(tensor is end for end in ends) and not f"{place.module}.".startswith(inside):
            yield place
            return

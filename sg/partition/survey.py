"""Lists the places where a model could be cut."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from sg.operations import OperationCounter
from sg.partition.crossings import crossings
from sg.partition.dominators import sides
from sg.partition.probe import fresh_copy, run_trial, untouched, watching, whole_graph
from sg.trees import call_with, tensors_in


@dataclass(frozen=True)
class Candidate:
    """A module that runs once and after which weights remain to be trained."""

    name: str
    shapes: list[tuple[int, ...]]
    cost_share: float
    """The share of the forward pass's floating-point operations up to this cut."""
    crossings: list[str]
    skipped: bool
    """Whether a skip path is among the crossings; tied parameters alone can be frozen or untied."""


def survey(model: nn.Module, example: Any, describe: bool = True) -> list[Candidate]:
    """Every possible cut of `model` in forward order, with its shapes, its cost and what crosses it.

    Without `describe`, `crossings` stay empty, which spares a walk through the graph for each such cut.
    """
    modules = {name: module for name, module in model.named_modules() if name}
    trial = run_trial(model, example, modules)
    if trial.output.grad_fn is None:
        return []
    shares = _cost_shares(model, example, modules)
    by_node = sides(trial.output.grad_fn, {id(parameter) for parameter in model.parameters()})
    candidates = []
    for name, node in trial.nodes.items():
        if trial.calls[name] == 1 and (own := by_node.get(node)) and own.has_later_weights:
            is_crossed = own.is_tied or own.is_skipped
            found = crossings(model, trial.output, {node: name}) if describe and is_crossed else []
            shapes = [tuple(each.shape) for each in tensors_in(trial.values[name]) if each.requires_grad]
            descriptions = [crossing.description for crossing in found]
            candidates.append(Candidate(name, shapes, shares[name], descriptions, own.is_skipped))
    return candidates


def _cost_shares(model: nn.Module, example: Any, modules: dict[str, nn.Module]) -> dict[str, float]:
    counter = OperationCounter()
    spent: dict[str, int] = {}

    def watch(name: str, output: Any) -> None:
        spent[name] = counter.total

    # With gradients on, so that no module takes a fused path that skips its children.
    with (
        untouched(model, training=False),
        torch.enable_grad(),
        whole_graph(),
        watching(modules, watch),
        counter,
    ):
        call_with(model, fresh_copy(example))
    total = max(counter.total, 1)
    return {name: spent.get(name, 0) / total for name in modules}

"""Finds what carries true gradients past a cut, by walking the autograd graph."""

from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

from torch import Tensor, nn

Node = Any


@dataclass(frozen=True)
class Crossing:
    """A way past `cut`: a parameter that both sides use, or an activation that skips it."""

    cut: str
    description: str
    parameter: str | None = None


def crossings(
    model: nn.Module, output: Tensor, cuts: Mapping[Node, str], inputs: Iterable[Tensor] = ()
) -> list[Crossing]:
    """Walk back from `output` and from each cut; a node that two walks reach is a crossing.

    `cuts` maps each cut's node to its name, in forward order. A node's `activation_inputs` is the slice of
    its inputs that cross the cut.
    """
    boundary = {*cuts, *(tensor.grad_fn for tensor in inputs)}
    starts = [
        (name, [parent for parent, _ in node.next_functions[node.activation_inputs]])
        for node, name in cuts.items()
    ]
    stage_of: dict[Node, str | None] = {}
    shared: dict[Node, str] = {}
    for stage, roots in [*starts, (None, [output.grad_fn])]:
        pending = list(roots)
        while pending:
            node = pending.pop()
            if node is None or node in boundary:
                continue
            if node not in stage_of:
                stage_of[node] = stage
                pending += [parent for parent, _ in node.next_functions]
            elif stage_of[node] != stage:
                shared[node] = str(stage_of[node])
    found = [_describe(model, node, cut) for node, cut in shared.items()]
    return list(dict.fromkeys(found))


def ancestors(node: Node, stop: Collection[Node] = ()) -> Iterator[Node]:
    """`node` and all that it was computed from, nearest first."""
    seen, pending = {node, None, *stop}, deque([node])
    while pending:
        node = pending.popleft()
        yield node
        for parent, _ in node.next_functions:
            if parent not in seen:
                seen.add(parent)
                pending.append(parent)


def nearest_weights(tensor: Tensor, count: int, ndim: int | None = None) -> list[Tensor]:
    """The first `count` weights that produced `tensor`, nearest first; with `ndim`, only such weights."""
    nodes = ancestors(tensor.grad_fn) if tensor.grad_fn else ()
    leaves = (getattr(node, "variable", None) for node in nodes)
    weights = (leaf for leaf in leaves if isinstance(leaf, nn.Parameter) and leaf.numel())
    return list(islice((each for each in weights if ndim in (None, each.ndim)), count))


def leaves_of(tensors: Iterable[Tensor]) -> list[Tensor]:
    """The leaves to which `tensors` would send a gradient."""
    tensors = list(tensors)
    leaves = [tensor for tensor in tensors if tensor.grad_fn is None and tensor.requires_grad]
    seen = {None, *(tensor.grad_fn for tensor in tensors)}
    pending: list[Node] = list(seen - {None})
    while pending:
        node = pending.pop()
        parents = node.next_functions
        if not parents and hasattr(node, "variable"):
            leaves.append(node.variable)
        for parent, _ in parents:
            if parent not in seen:
                seen.add(parent)
                pending.append(parent)
    return leaves


def _describe(model: nn.Module, node: Node, cut: str) -> Crossing:
    names: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(id(parameter), []).append(name)
    if hasattr(node, "variable") and id(node.variable) in names:
        aliases = names[id(node.variable)]
        return Crossing(cut, f"the tied parameter {' = '.join(aliases)}", aliases[0])
    for ancestor in ancestors(node):
        if id(getattr(ancestor, "variable", None)) in names:
            owner = names[id(ancestor.variable)][0]
            return Crossing(cut, f"a skip path from after '{owner.rpartition('.')[0] or owner}'")
    return Crossing(cut, "a skip path from the input")

"""What lies before and after each node of an autograd graph, from one pass over it."""

from collections import defaultdict
from collections.abc import Container
from graphlib import TopologicalSorter
from typing import NamedTuple

from sg.partition.crossings import Node, ancestors


class Sides(NamedTuple):
    """What a cut at one node would meet."""

    has_later_weights: bool
    is_tied: bool
    """Whether a weight is used on both sides."""
    is_skipped: bool
    """Whether anything else is."""


def sides(output: Node, weights: Container[int]) -> dict[Node, Sides]:
    """`weights` are the parameters' ids. A node dominates those whose gradient can only come through it."""
    users: dict[Node, list[Node]] = {node: [] for node in ancestors(output)}
    for node in users:
        for parent in _parents(node):
            users[parent].append(node)
    order = list(TopologicalSorter(users).static_order())
    dominator, depth = {output: output}, {output: 0}
    for node in order[1:]:
        common, *others = users[node]
        for other in others:
            while common is not other:
                if depth[common] < depth[other]:
                    common, other = other, common
                common = dominator[common]
        dominator[node], depth[node] = common, depth[common] + 1

    is_weight = {node: id(getattr(node, "variable", None)) in weights for node in order}
    total, dominated = sum(is_weight.values()), defaultdict(int, is_weight)
    # The least depth of a dominator of anything that the node's dominated part uses, for others and weights.
    reach = {node: [depth[node], depth[node]] for node in order}
    found = {}
    for node in reversed(order):
        own, above = reach[node], dominator[node]
        for parent in _parents(node):
            own[is_weight[parent]] = min(own[is_weight[parent]], depth[dominator[parent]])
        found[node] = Sides(dominated[node] < total, own[True] < depth[node], own[False] < depth[node])
        reach[above] = list(map(min, reach[above], own))
        dominated[above] += dominated[node]
    return found


def _parents(node: Node) -> list[Node]:
    return [parent for parent, _ in node.next_functions if parent is not None]

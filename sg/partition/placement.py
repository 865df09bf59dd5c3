"""Turns names, patterns and rules into the modules after which a model is cut."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from sg.errors import UsageError, unknown
from sg.partition.survey import Candidate, survey


@dataclass(frozen=True)
class Every:
    """Cut after every `n`th layer. Activations and norms count with the layer before them."""

    n: int = 1
    skips: bool = True
    """Whether the engine may also cut where a tensor goes round the cut."""

    def names(self, model: nn.Module, example: Any, carries_skips: bool = False) -> list[str]:
        if self.n < 1:
            raise UsageError(f"Cannot cut after every {self.n} layers: the least is 1.")
        layers = [candidate.name for candidate in _layer_ends(model, example, carries_skips and self.skips)]
        if self.n > len(layers) > 0:
            raise UsageError(f"Cannot cut after every {self.n} layers: the most here is {len(layers)}.")
        return layers[self.n - 1 :: self.n]


@dataclass(frozen=True)
class Balanced:
    """Cut between layers into `k` stages, so that the costliest stage is as cheap as can be."""

    k: int
    skips: bool = True
    count_predictors: bool = False
    """Whether the engine measures `cut_cost` on a first set of cuts, and then cuts again."""
    cut_cost: float = 0.0
    """What a cut adds to the stage before it, as a share of the whole model's cost."""

    def names(self, model: nn.Module, example: Any, carries_skips: bool = False) -> list[str]:
        layers = _layer_ends(model, example, carries_skips and self.skips)
        if not 1 <= self.k <= len(layers) + 1:
            raise UsageError(f"Cannot make {self.k} stages: this model allows 1 to {len(layers) + 1}.")
        edges = [0.0, *(layer.cost_share for layer in layers), 1.0]
        # best[end]: the largest cost, the sum of squared costs and the cuts of the best split up to `end`.
        best: dict[int, tuple[float, float, list[int]]] = {0: (0.0, 0.0, [])}
        for stage in range(1, self.k + 1):
            best = {
                end: min(
                    (max(worst, cost), squares + cost**2, [*cuts, end])
                    for start, (worst, squares, cuts) in best.items()
                    if start < end
                    for cost in [edges[end] - edges[start] + (self.cut_cost if stage < self.k else 0)]
                )
                for end in range(stage, len(edges))
            }
        return [layers[end - 1].name for end in best[len(edges) - 1][2][:-1]]


After = str | int | Sequence[str | int] | Every | Balanced


def resolve_names(model: nn.Module, after: After, example: Any, carries_skips: bool = False) -> list[str]:
    """The module names that `after` stands for. In a pattern, `*` stays within one dotted part."""
    if isinstance(after, Every | Balanced):
        return after.names(model, example, carries_skips)
    wanted = [str(after)] if isinstance(after, str | int) else [str(name) for name in after]
    modules = [name for name, _ in model.named_modules(remove_duplicate=False) if name]
    possible: list[str] = []
    names = []
    for pattern in wanted:
        if pattern in modules:
            names.append(pattern)
            continue
        if set(pattern) & set("*?["):
            possible = possible or [candidate.name for candidate in survey(model, example, describe=False)]
        matches = [name for name in possible if _matches(name, pattern)]
        if not matches:
            raise unknown("cut", pattern, modules)
        names += matches
    return list(dict.fromkeys(names))


def _matches(name: str, pattern: str) -> bool:
    parts, wanted = name.split("."), pattern.split(".")
    return len(parts) == len(wanted) and all(map(fnmatchcase, parts, wanted))


def _layer_ends(model: nn.Module, example: Any, carries_skips: bool) -> list[Candidate]:
    """The cuts between the children of a Sequential, or else between the blocks in a model's lists.

    A cut that a path skips is one of them only if the caller `carries_skips`, and among a model's other
    children only if there is no clean one.
    """
    blocks = _sequence(model, "") if isinstance(model, nn.Sequential) else list(_listed_blocks(model, ""))
    units, found = (
        blocks or [name for name, _ in model.named_children()],
        survey(model, example, describe=False),
    )
    clean = _ends_among(model, units, [each for each in found if not each.skipped])
    return _ends_among(model, units, found) if carries_skips and (blocks or not clean) else clean


def _ends_among(model: nn.Module, units: Sequence[str], found: Sequence[Candidate]) -> list[Candidate]:
    candidates = {each.name: each for each in found}
    layers: list[list[str]] = []
    for name in units:
        if _has_weights(model.get_submodule(name)):
            layers.append([name])
        elif layers:
            layers[-1].append(name)
    if isinstance(model, nn.Sequential):
        layers = layers[:-1]
    ends = {next((name for name in reversed(layer) if name in candidates), None) for layer in layers}
    return [candidate for name, candidate in candidates.items() if name in ends]


def _has_weights(module: nn.Module) -> bool:
    return any(parameter.ndim > 1 for parameter in module.parameters())


def _sequence(sequential: nn.Module, prefix: str) -> list[str]:
    """Its children, or those of an inner Sequential that holds all the weights."""
    weighted = [(name, child) for name, child in sequential.named_children() if _has_weights(child)]
    if len(weighted) == 1 and isinstance(weighted[0][1], nn.Sequential):
        return _sequence(weighted[0][1], f"{prefix}{weighted[0][0]}.")
    return [prefix + name for name, _ in sequential.named_children()]


def _listed_blocks(module: nn.Module, prefix: str) -> Iterator[str]:
    for name, child in module.named_children():
        if isinstance(module, nn.Sequential | nn.ModuleList):
            yield prefix + name
        else:
            yield from _listed_blocks(child, f"{prefix}{name}.")

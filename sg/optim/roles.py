"""Tells a model's hidden matrices from its embeddings and readouts."""

from collections.abc import Iterable, Set
from typing import Any

from torch import Tensor, nn


class Parameters(list[Any]):
    """What an optimiser is given: parameters or groups of them, and which of those are hidden matrices."""

    def __init__(self, items: Iterable[Any], hidden: Set[Tensor] = frozenset()) -> None:
        super().__init__(items)
        self.hidden = hidden


def hidden_matrices(model: nn.Module, output: Tensor) -> frozenset[Tensor]:
    """`output` is the model's, with its graph."""
    tables = {each.weight for each in model.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag)}
    matrices = {each for each in model.parameters() if each.ndim == 2 and min(each.shape) > 1}
    return frozenset(matrices - tables - _readouts(output))


def _readouts(output: Tensor) -> set[Tensor]:
    """The weights that no other weight separates from the output."""
    found: set[Tensor] = set()
    waiting: list[Any] = [output.grad_fn] if output.grad_fn else []
    seen = set(waiting)
    while waiting:
        sources = _sources(waiting.pop())
        if weights := [weight for each in sources if (weight := _weight_behind(each)) is not None]:
            found.update(weights)
        else:
            waiting += [each for each in sources if each not in seen]
            seen.update(sources)
    return found


def _weight_behind(node: Any) -> Tensor | None:
    """The matrix or kernel of which this is a transpose, a cast or the like."""
    while len(sources := _sources(node)) == 1:
        node = sources[0]
    weight = getattr(node, "variable", None)
    return weight if isinstance(weight, nn.Parameter) and weight.ndim > 1 else None


def _sources(node: Any) -> list[Any]:
    return [source for source, _ in node.next_functions if source is not None]

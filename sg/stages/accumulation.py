"""The mean of a part's gradients over several batches."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sg.torch_internals import for_each


class Arrivals(NamedTuple):
    """The host's share of what one operation did to an accumulator, which a CUDA graph does not repeat."""

    parameters: frozenset[int] = frozenset()
    ends_batch: bool = False


class Accumulator:
    """Its tensors keep their addresses and every batch does the same to them, so one graph serves all."""

    def __init__(self, parameters: Sequence[Tensor], batches: int) -> None:
        self._parameters, self._batches = parameters, batches
        self._sums: dict[int, Tensor] = {}
        self._reached: set[int] = set()
        """The parameters that have had a gradient since the last update. The others sit it out."""
        self._count = 0
        self.arrivals = Arrivals()
        self.norm: Tensor | None = None
        """Of all stages' sums, where they are clipped together."""

    def add(self, gradients: Sequence[Tensor | None]) -> None:
        given = {index: each for index, each in enumerate(gradients) if each is not None}
        for index, parameter in enumerate(self._parameters):
            if index not in self._sums:
                self._sums[index] = torch.zeros_like(parameter)
            if index in given and given[index].is_sparse and index not in self._reached:
                self._sums[index] = torch.zeros_like(given[index])
        if given:
            sums = [self._sums[index] for index in given]
            for_each("add_", sums, list(given.values()), alpha=1 / self._batches)
        self.arrivals = self.arrivals._replace(parameters=self.arrivals.parameters.union(given))

    def end_batch(self, norm: Tensor | None = None) -> None:
        if norm is not None:
            self.norm = norm.clone() if self.norm is None else self.norm.copy_(norm)
        self.arrivals = self.arrivals._replace(ends_batch=True)

    def sums(self, everything: bool = False) -> list[Tensor | None]:
        """With `everything`, zeros too, so that a graph reads the same tensors each time."""
        wanted = self._sums.keys() if everything else self._reached | self.arrivals.parameters
        return [self._sums[index] if index in wanted else None for index in range(len(self._parameters))]

    def overwrite(self, sums: Sequence[Tensor | None]) -> None:
        for index, each in self._sums.items():
            new = sums[index]
            each.zero_() if new is None else each.copy_(new)

    def take_arrivals(self) -> Arrivals:
        arrivals, self.arrivals = self.arrivals, Arrivals()
        return arrivals

    def is_full(self) -> bool:
        """Call this after each operation."""
        arrivals = self.take_arrivals()
        self._reached |= arrivals.parameters
        self._count += arrivals.ends_batch
        return self._count == self._batches

    def clear(self) -> None:
        if self._reached:
            for_each("zero_", [self._sums[index] for index in self._reached])
        self._reached, self._count = set(), 0

    def state_dict(self) -> dict[str, Any]:
        return {"batches": self._count, "sums": {index: self._sums[index] for index in sorted(self._reached)}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._sums = {index: each.to(self._parameters[index].device) for index, each in state["sums"].items()}
        self._reached, self._count = set(self._sums), state["batches"]
        self.arrivals, self.norm = Arrivals(), None

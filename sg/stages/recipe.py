"""How gradients become updates, apart from the optimiser."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field

from torch import Tensor

from sg.errors import UsageError
from sg.optim.groups import Group


@dataclass
class Recipe:
    clip: float | None = None
    accumulate: int = 1
    groups: Mapping[Tensor, Group] = field(default_factory=dict)
    """The optimiser's settings, for the parameters that have their own."""
    hidden: Set[Tensor] = frozenset()
    """The model's hidden matrices."""

    def __post_init__(self) -> None:
        if self.clip is not None and (isinstance(self.clip, bool) or not 0 < self.clip < float("inf")):
            raise UsageError(f"clip must be a norm above 0, or left out for no clipping, not {self.clip}.")
        if type(self.accumulate) is not int or self.accumulate < 1:
            raise UsageError(f"accumulate must be a whole number of batches from 1, not {self.accumulate}.")

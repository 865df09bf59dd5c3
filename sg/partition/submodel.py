"""One stage's share of a model's computation."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from sg.errors import LeakError
from sg.partition.crossings import leaves_of
from sg.predictors import Site
from sg.python_state.reach import Unwatched

Finish = Callable[[Any], Tensor]
"""From the model's output to the loss."""


@dataclass
class Boundary:
    """What the example showed about one cut. A label names a tensor that crosses it, in every batch."""

    cut: str
    carries_all: bool = True
    """Whether a gradient also comes back for tensors that are no site, as only backpropagation can use."""
    sites: dict[Hashable, Site] = field(default_factory=dict)
    """The tensors to which the loss sends a gradient."""
    differentiable: list[Hashable] = field(default_factory=list)
    """Those, and all others that required one."""


class Outcome(NamedTuple):
    value: Any
    """The message for the next stage, or else the model's output."""
    inputs: list[Tensor]
    """Leaves, one for each of the previous stage's `outputs`."""
    outputs: dict[Hashable, Tensor]
    """By label, the sites first. On the last stage, the loss."""
    at_cut: list[Tensor]
    """What the cut's injector sees: its module's differentiable outputs, then the sites that skip it."""
    roots: list[Tensor]
    """The tensors of `outputs`. A later stage may add a weight, here and to `inputs`, until it has run."""


class Submodel(Unwatched):
    """`module` holds the parameters and buffers that the stage owns."""

    def __init__(self, index: int, module: nn.Module, boundaries: Sequence[Boundary]) -> None:
        self.index, self.module = index, module
        self.before = boundaries[index - 1] if index else None
        self.after = boundaries[index] if index < len(boundaries) else None
        self.weights: Mapping[Tensor, str] = {}
        """The names of the whole model's trainable parameters."""
        self.own_weights: set[Tensor] = set()
        self.learning = True
        """While true, it notes what the example does. Later it relies on that."""

    def run(self, value: Any, finish: Finish, input_gradient: bool) -> Outcome:
        """The stage on `value`, which it leaves as it is."""
        raise NotImplementedError

    def require_no_leak(
        self,
        outputs: Mapping[Hashable, Tensor],
        allowed: Iterable[Tensor],
        sends_back: Callable[[Tensor], bool] = lambda weight: False,
    ) -> None:
        """A stage differentiates for its own weights and inputs only, so any other gradient would be lost.

        `sends_back` may make a way back for the gradient of another stage's weight, and says whether it has.
        """
        own = set(allowed)
        for leaf in leaves_of(outputs.values()):
            if leaf in self.own_weights:
                continue
            if (name := self.weights.get(leaf)) and not sends_back(leaf):
                raise LeakError(
                    f"Stage {self.index} uses {name}, which another stage trains, and did not use it for the "
                    "example. Give an example that does, or cut elsewhere. A layer that the example leaves "
                    "out is trained with the one that is defined before it. For a penalty, use weight decay."
                )
            if hasattr(leaf, _CUT_MARK) and leaf not in own:
                raise LeakError(
                    f"Stage {self.index} sends a gradient to a tensor from before cut "
                    f"'{getattr(leaf, _CUT_MARK)}' that has no way back: it had none for the example, or "
                    "compiled code made or took it unseen. Give an example that uses it, or cut elsewhere."
                )


_CUT_MARK = "_sg_cut"


def input_leaf(tensor: Tensor, cut: str) -> Tensor:
    """Where a stage's graph begins."""
    leaf = tensor.detach().requires_grad_()
    setattr(leaf, _CUT_MARK, cut)
    return leaf

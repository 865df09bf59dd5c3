"""The base class of predictors, and what they are told about a batch."""

from collections.abc import Callable
from types import MappingProxyType
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from sg.predictors.objective import BatchLoss
from sg.predictors.side_inputs import SideInputs


class Context(NamedTuple):
    """The batch that an activation belongs to."""

    labels: Any = None
    """As the loss gets them."""
    inputs: SideInputs = MappingProxyType({})
    """The model's tensor arguments by name, such as `attention_mask` or a timestep."""
    mask: Tensor | None = None
    """For a padded sequence: (batch, time), true at real positions."""
    loss: BatchLoss | None = None
    """The user's loss. None where heads use the default loss of the labels."""


NO_CONTEXT = Context()


class Predictor(nn.Module):
    """Predicts the gradient at one tensor of a cut. Only `forward` must be written.

    It works in units of one sample's loss, or one token's where each has a label. The four attributes below
    that are None may be defined as methods.
    """

    conditioned = False
    """Whether `forward` needs one class or row of numbers for each sample or token as its `labels`."""
    label_weight = 1.0
    """How much a loss that `forward` returns counts beside the distance from the target."""

    distance: Callable[[Tensor, Tensor], Tensor] | None = None
    """`distance(prediction, target)`, summed over the batch. By default the squared error."""
    update: Callable[[Tensor, Tensor | None, Tensor], None] | None = None
    """`update(activation, labels, target)` changes buffers in place, once for each target, with no graph."""
    optimizer: Callable[[list[nn.Parameter]], Optimizer] | None = None
    """`optimizer(parameters)` makes the predictor's own. By default it has one like the model's."""
    lr_schedule: Callable[[int], float] | None = None
    """`lr_schedule(step)` multiplies its rate, in place of the model's schedule."""

    def forward(
        self, activation: Tensor, labels: Tensor | None, context: Context
    ) -> Tensor | tuple[Tensor, Tensor]:
        """The gradient, in the activation's shape, or that and a loss of its own. It must change no state."""
        raise NotImplementedError

    def error_weight(self, activation: Tensor) -> Tensor | float:
        """A factor on the squared error that brings it near 1, so that plain SGD can train the predictor."""
        return 1.0

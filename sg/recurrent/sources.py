"""The injector's pre-hooks in a window's backward pass: at its last state, and then at its first."""

from typing import Any

import torch
from torch import Tensor, nn

from sg.errors import UsageError
from sg.injection.injector import Gradients, Source
from sg.predictors.cut_predictor import Prediction
from sg.predictors.rule import SyntheticGradient
from sg.recurrent.predictors import EdgePredictors


class Entry(Source):
    """The window's first state. The gradient that reaches it is the target for the prediction made there.

    The prediction is made again, since an optimiser step and perhaps a checkpoint lie in between.
    """

    positions = (0,)

    def __init__(
        self, predictors: EdgePredictors, rows: Tensor, carried: dict[str, Any], measures: dict[str, Tensor]
    ) -> None:
        self.predictors, self.rows, self.measures = predictors, rows, measures
        self.predictor = predictors.at(carried["position"])
        self.parameters = [each for each in self.predictor.parameters() if each.requires_grad]
        self.code = None if carried["code"] is None else carried["code"].to(rows.device)
        self.continuing = None if carried["ended"] is None else ~carried["ended"].to(rows.device)
        self.live: Any = None
        """`rows` as the window uses them. Dropped once it is over, since their graph leads back here."""
        self.unit: Tensor | None = None
        """One label's weight in this backward pass."""
        self.through_exit = False
        self.correction: Tensor | None = None

    def restore_bootstrap(self, last: Tensor, withheld: Tensor) -> None:
        """Add to the target the part of the next synthetic gradient that the model was not given."""
        if last.requires_grad:
            (self.correction,) = torch.autograd.grad(
                last, self.live, withheld, retain_graph=True, allow_unused=True
            )

    def auxiliary_loss(self, synthetic: Tensor, ends: Tensor | None) -> Tensor | None:
        """The error in predicting the next edge's `synthetic` from this one, within one episode."""
        same_episode = (
            torch.ones_like(self.rows[:, 0], dtype=torch.bool) if self.continuing is None else self.continuing
        )
        if ends is not None:
            same_episode = same_episode & ~ends.any(1)
        head = self.predictors.auxiliary
        if head is None or not same_episode.any():
            return None
        (predicted,) = head([self.live[same_episode]], _select_rows(self.code, same_episode)).gradients
        return (predicted - synthetic[same_episode]).square().sum()

    def __call__(self, injector: nn.Module, grad_output: Gradients) -> Gradients:
        (gradient,) = grad_output
        if not self.through_exit:
            raise UsageError(
                "Backpropagate the loss that leave() returns: only it carries the synthetic gradient."
            )
        if gradient is None or self.unit is None or not self.parameters:
            return (None,)
        target = gradient / self.unit.masked_fill(self.unit == 0, 1)
        target = _select_rows(
            target if self.correction is None else target + self.correction, self.continuing
        )
        with torch.enable_grad():
            prediction = self.predictor(
                [_select_rows(self.rows, self.continuing)], _select_rows(self.code, self.continuing)
            )
        # The weight is 1, since the target is already that of one label's loss.
        synthetic = SyntheticGradient(prediction, 1.0)
        self.measures["predictor_loss"], self.parameter_gradients = synthetic.predictor_backward(
            [target], len(target) * self.unit.abs(), self.parameters
        )
        return (None,)


class Exit(Source):
    """The window's loss, last state and auxiliary loss. Whatever scales the first now scales the others."""

    def __init__(
        self,
        entry: Entry | None,
        weight: float | None,
        prediction: Prediction | None,
        auxiliary: float | None,
    ) -> None:
        self.entry, self.weight, self.prediction, self.auxiliary = entry, weight, prediction, auxiliary
        self.positions = [0, *[1] * (prediction is not None), *[2] * (auxiliary is not None)]

    def __call__(self, injector: nn.Module, grad_output: Gradients) -> Gradients | None:
        outer = grad_output[0]
        if self.entry is not None:
            self.entry.through_exit = True
        if outer is None or self.weight is None:
            return None
        unit = outer.to(torch.promote_types(outer.dtype, torch.float32)) * self.weight
        if self.entry is not None:
            self.entry.unit = unit
        gradients = [outer]
        if self.prediction is not None:
            gradients += SyntheticGradient(self.prediction, unit).gradients
        if self.auxiliary is not None:
            gradients.append(unit * self.auxiliary)
        return tuple(gradients)


def _select_rows(tensor: Any, rows: Tensor | None) -> Any:
    return tensor if tensor is None or rows is None else tensor[rows]

"""The synthetic-gradient rule: weigh a prediction, inject it, and fit the predictor to what arrives.

`decouple`, the engine's methods and the edge of a recurrent window all go through this.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sg.errors import UsageError
from sg.predictors.cut_predictor import Prediction

Gradients = tuple[Tensor | None, ...]


class SyntheticGradient(NamedTuple):
    """A prediction in the units of the user's loss. It keeps its graph, for the predictor's backward pass."""

    prediction: Prediction
    weight: Tensor | float
    """One sample's or token's share of the loss."""

    @classmethod
    def for_loss(cls, prediction: Prediction, scale: Tensor | float) -> Self:
        """For `scale` times the loss that the prediction was made under, or else the batch's mean."""
        return cls(
            prediction, scale / prediction.terms if prediction.weight is None else scale * prediction.weight
        )

    @property
    def gradients(self) -> list[Tensor]:
        return [gradient.detach() * self.weight for gradient in self.prediction.gradients]

    def inject(self, injector: nn.Module, grad_output: Gradients) -> Gradients:
        """The backward pre-hook of a stage that does not wait for the next one's gradient."""
        return tuple(self.gradients)

    def mix(self, injector: nn.Module, grad_output: Gradients, backprop_mix: float) -> Gradients:
        """The backward pre-hook of BP(λ)."""
        return mixed(self.gradients, grad_output, backprop_mix)

    def error(self, targets: Sequence[Tensor | None]) -> Tensor:
        """The mean squared distance from each sample's target, in units of that sample's own loss."""
        prediction, errors = self.prediction, []
        distances = prediction.distances or [None] * len(targets)
        for gradient, unit, distance, target in zip(
            prediction.gradients, prediction.units, distances, self._in_units(targets), strict=True
        ):
            if target is None:
                continue
            if distance is not None:
                errors.append(distance(gradient, target))
            elif isinstance(unit, Tensor):
                errors.append((F.mse_loss(gradient, target, reduction="none") * unit).sum())
            else:
                errors.append(F.mse_loss(gradient, target, reduction="sum") * unit)
        return sum(errors[1:], errors[0]) / prediction.terms

    def observations(self, targets: Sequence[Tensor | None]) -> list[Any]:
        """For `CutPredictor.update`. Empty if no predictor keeps state."""
        seen = self.prediction.seen
        return (
            [(*each, target) for each, target in zip(seen, self._in_units(targets), strict=True)]
            if seen
            else []
        )

    @torch.no_grad()
    def agreement(self, targets: Sequence[Tensor | None]) -> tuple[Tensor, Tensor]:
        """The SG's cosine with its target, and its norm over the target's. Both are 0 for a zero target.

        A negative weight, as under a negated loss, turns the sign of both.
        """
        pairs = [pair for pair in zip(self.prediction.gradients, targets, strict=True) if pair[1] is not None]
        ours, theirs = (
            torch.cat([each.flatten() for each in side]) if len(side) > 1 else side[0].flatten()
            for side in zip(*pairs, strict=True)
        )
        theirs = theirs.to(ours.dtype)
        ratio = (ours @ ours / (squares := theirs @ theirs)).sqrt_()
        cosine = ours @ theirs / (ratio * squares)
        return cosine.nan_to_num_(0, 0, 0), ratio.mul_(self.weight).nan_to_num_(0, 0, 0)

    def _in_units(self, targets: Sequence[Tensor | None]) -> list[Tensor | None]:
        weight = self.weight
        weight = weight.where(weight != 0, 1) if isinstance(weight, Tensor) else weight or 1.0
        pairs = zip(self.prediction.gradients, targets, strict=True)
        return [None if target is None else target.to(each.dtype) / weight for each, target in pairs]

    def predictor_loss(self, error: Tensor, scale: Tensor | float) -> Tensor:
        """The error plus each predictor's own loss, such as a critic's on the labels.

        `scale` is that of the user's loss, so that accumulation and a GradScaler treat both alike.
        """
        for losses, weight in zip(self.prediction.losses, self.prediction.label_weights, strict=True):
            if weight and losses is not None:
                error = torch.add(error, losses.mean(), alpha=weight)
        return error * scale

    def predictor_backward(
        self, targets: Sequence[Tensor | None], scale: Tensor | float, parameters: Sequence[Tensor]
    ) -> tuple[Tensor, Gradients]:
        """The error, and the gradients of the predictor's `parameters`. It may run inside a backward pass."""
        with torch.enable_grad():
            error = self.error(targets)
            loss = self.predictor_loss(error, scale)
        return error.detach(), torch.autograd.grad(loss, parameters, allow_unused=True) if parameters else ()


def mixed(synthetic: Sequence[Tensor], arriving: Gradients, backprop_mix: float) -> Gradients:
    """A tensor that nothing used gets no gradient."""
    pairs = zip(synthetic, arriving, strict=True)
    return tuple(None if theirs is None else _mixed(ours, theirs, backprop_mix) for ours, theirs in pairs)


def _mixed(synthetic: Tensor, arriving: Tensor, backprop_mix: float) -> Tensor:
    """The ends are exact, so that a NaN on the unused side stays out."""
    if backprop_mix in (0, 1):
        return arriving if backprop_mix else synthetic
    return torch.lerp(synthetic.to(arriving.dtype), arriving, backprop_mix)


def checked_mix(backprop_mix: float) -> float:
    if not 0 <= backprop_mix <= 1:
        raise UsageError(f"backprop_mix must lie between 0 and 1, not {backprop_mix}.")
    return backprop_mix

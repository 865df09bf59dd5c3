"""The synthetic-gradient rule: weigh a prediction, inject it, and fit the predictor to what arrives.

`decouple`, the engine's methods and the edge of a recurrent window all go through this.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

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
        """For a loss that is `scale` times the batch's mean."""
        return cls(prediction, scale / prediction.terms)

    @property
    def gradients(self) -> list[Tensor]:
        return [gradient.detach() * self.weight for gradient in self.prediction.gradients]

    def inject(self, injector: nn.Module, grad_output: Gradients) -> Gradients:
        """The backward pre-hook of a stage that does not wait for the next one's gradient."""
        return tuple(self.gradients)

    def mix(self, injector: nn.Module, grad_output: Gradients, backprop_mix: float) -> Gradients:
        """The backward pre-hook of BP(λ). A tensor that nothing used gets no gradient."""
        return tuple(
            None if arriving is None else _mixed(synthetic, arriving, backprop_mix)
            for synthetic, arriving in zip(self.gradients, grad_output, strict=True)
        )

    def error(self, targets: Sequence[Tensor | None]) -> Tensor:
        """The mean squared distance from each sample's target, in units of that sample's own loss."""
        prediction, errors = self.prediction, []
        weight = self.weight if isinstance(self.weight, Tensor) else self.weight or 1.0
        for gradient, unit, target in zip(prediction.gradients, prediction.units, targets, strict=True):
            if target is None:
                continue
            target = target.to(gradient.dtype) / weight
            if isinstance(unit, Tensor):
                errors.append((F.mse_loss(gradient, target, reduction="none") * unit).sum())
            else:
                errors.append(F.mse_loss(gradient, target, reduction="sum") * unit)
        return sum(errors[1:], errors[0]) / prediction.terms

    def predictor_loss(self, error: Tensor, scale: Tensor | float) -> Tensor:
        """The error plus each critic's loss on the labels.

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


def _mixed(synthetic: Tensor, arriving: Tensor, backprop_mix: float) -> Tensor:
    """The ends are exact, so that a NaN on the unused side stays out."""
    if backprop_mix in (0, 1):
        return arriving if backprop_mix else synthetic
    return torch.lerp(synthetic.to(arriving.dtype), arriving, backprop_mix)


def checked_mix(backprop_mix: float) -> float:
    if not 0 <= backprop_mix <= 1:
        raise UsageError(f"backprop_mix must lie between 0 and 1, not {backprop_mix}.")
    return backprop_mix

"""Reads from the gradient at a model's output how the user's loss relates to its batch mean.

Predictors work in units of one sample's loss. To inject in the user's units, a cut needs the factor that sum
reduction, accumulation, a weight or a GradScaler put on the loss. For the usual losses the gradient at the
output is that factor times a known function of the output, so the factor can be read exactly.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn

from sg.errors import UsageError

_SAMPLED_ROWS = 32
# Wide enough for bfloat16 rounding.
_TOLERANCE = 0.01


@dataclass
class Reading:
    """One backward pass's loss over its batch mean."""

    value: float = 1.0


class LossScale(nn.Module):
    """Reads the scale in each backward pass. For an unknown loss it measures once, and keeps that figure."""

    def __init__(self, last: float | None = None) -> None:
        super().__init__()
        self.last = last

    def watch(self, output: Tensor, labels: Any, stated: float | None = None) -> Reading:
        """A reading that is filled in as soon as a gradient reaches `output`."""
        reading = Reading(stated or self.last or 1.0)
        if stated is not None or not output.requires_grad:
            return reading
        sample, half = _OutputSample(output, labels), output.dtype == torch.float16

        def read(gradient: Tensor | None) -> None:
            if gradient is None:
                return
            exact = sample.exact_scale(gradient)
            if exact is None and self.last is None:
                if half and gradient.isfinite().all():
                    raise UsageError(
                        "In float16 a GradScaler keeps changing the loss's scale, and for this loss sg cannot "
                        "read it. Use bfloat16, or pass conditioned_on(y, loss_scale=scaler.get_scale())."
                    )
                self.last = sample.rough_scale(gradient)
            self.last = exact or self.last
            reading.value = self.last or 1.0

        output.register_hook(read)
        return reading

    def copy(self) -> "LossScale":
        return LossScale(self.last)

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.last or 0.0, dtype=torch.float64)

    def set_extra_state(self, state: Tensor) -> None:
        self.last = state.item() or None


class _OutputSample:
    """A few rows of one output, copied in the forward pass."""

    def __init__(self, output: Tensor, labels: Any) -> None:
        self.rows = math.prod(output.shape[:-1]) if output.ndim > 1 else output.numel()
        self.is_loss = output.ndim == 0
        self.output = self._sample(output.detach())
        comparable = isinstance(labels, Tensor) and labels.numel() == output.numel()
        self.labels = self._sample(labels.detach().reshape(output.shape)) if comparable else None

    def exact_scale(self, gradient: Tensor) -> float | None:
        """The loss over its batch mean, or None if the gradient is not that of a known loss."""
        if self.is_loss:
            return _usable(gradient.item())
        gradient = self._sample(gradient)
        for observed, unit in self._candidates(gradient):
            weight = observed.abs().sum() / unit.abs().sum()
            if (observed - weight * unit).abs().sum() <= _TOLERANCE * observed.abs().sum():
                return _usable(weight.item() * self.rows)
        return None

    def rough_scale(self, gradient: Tensor) -> float | None:
        """The scale at which one sample's gradient at the output has norm 1."""
        return _usable(gradient.double().norm().item() * math.sqrt(self.rows))

    def _sample(self, tensor: Tensor) -> Tensor:
        rows = rearrange(tensor, "... width -> (...) width") if tensor.ndim > 1 else tensor.reshape(-1, 1)
        # An odd stride, so that it does not keep meeting the same position of each sequence.
        return rows[:: (self.rows // _SAMPLED_ROWS) | 1].to(torch.float64, copy=True)

    def _candidates(self, gradient: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """For each known loss, a part of the gradient and what that part is for one sample's loss."""
        width = gradient.shape[1]
        if self.labels is not None:
            yield gradient, (self.output - self.labels) * (2 / width)  # squared error
            yield gradient, (self.output.sigmoid() - self.labels) / width  # binary cross-entropy
        # A single number is proportional to anything, so it proves nothing.
        rising = gradient > 0
        if width > 1 and rising.sum() > 1:
            # Cross-entropy, on the wrong classes alone: this needs no labels and skips ignored rows.
            yield gradient * rising, self.output.softmax(1) * rising
        if gradient.count_nonzero() > 1:
            # Negative log-likelihood, or absolute error.
            yield gradient, gradient.sign() / (1 if self.labels is None else width)


def _usable(scale: float) -> float | None:
    return scale if math.isfinite(scale) and scale > 0 else None

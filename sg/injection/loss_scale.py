"""Reads from the gradient at a model's output how the user's loss relates to its batch mean.

Predictors work in units of one sample's loss. To inject in the user's units, a cut needs the factor that sum
reduction, accumulation, a weight or a GradScaler put on the loss. For the usual losses the gradient at the
output is that factor times a known function of the output, so the factor can be read exactly. Any other loss
is measured against the nearest usual one, anew in each backward pass, so the reading follows the factor.
"""

import math
from collections.abc import Callable
from enum import IntEnum
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sg import torch_internals
from sg.injection.known_losses import Fit, class_fits, target_fits
from sg.injection.transforms import is_batched
from sg.losses import IGNORED_LABEL
from sg.trees import tensors_in

_SAMPLED_NUMBERS = 2**14
_LEAST_SAMPLED_ROWS = 8
_TOLERANCE = 1e-4
# Wide enough for bfloat16 rounding.
_HALF_TOLERANCE = 1e-2


class _Trust(IntEnum):
    """Where a loss uses several outputs, the highest decides, and among equals the nearest to the loss."""

    UNREAD = 0
    ZERO = 1
    OWN_LOSS = 2
    ROUGH = 3
    NEAR = 4
    EXACT = 5


class Reading:
    """One backward pass's loss over its batch mean."""

    def __init__(self, stated: float | None = None) -> None:
        self._scale = stated
        self._trust = _Trust.UNREAD
        self._pass: int | None = None
        self.labels_are_early = False
        """Whether the loss wants each token's label one position later than it was given."""

    @property
    def value(self) -> float:
        """A positive figure, for a caller that reads once and keeps it."""
        return abs(self._scale) if self._scale and math.isfinite(self._scale) else 1.0

    def take(self) -> float | None:
        """Zero for a loss with no gradient, NaN after an overflow, None if no output had a gradient."""
        # All cuts use the same figure, whatever later passes through a returned hidden state.
        self._trust = _Trust.EXACT
        return self._scale

    def offer(self, measure: Callable[[], tuple[float, _Trust]]) -> None:
        if self._pass != torch_internals.running_pass():
            self._pass, self._trust = torch_internals.running_pass(), _Trust.UNREAD
        if self._trust < _Trust.EXACT:
            scale, trust = measure()
            if trust > self._trust:
                self._scale, self._trust = scale, trust


class LossScale:
    """Reads the scale in each backward pass."""

    def __init__(self) -> None:
        self.last_kind: str | None = None
        # Tried now, so that its trial does not run inside the user's backward pass.
        _ = torch_internals.EARLY_RELEASE.obstacle

    def watch(self, output: Any, labels: Any, stated: float | None = None) -> Reading:
        """A reading that is filled in as soon as a gradient reaches a tensor in `output`."""
        reading = Reading(stated)
        for tensor in tensors_in(output) if stated is None else ():
            if not (tensor.requires_grad and tensor.is_floating_point()):
                continue
            watcher = _Watcher(self, reading, tensor.detach(), labels)
            tensor.register_hook(watcher)
            # An in-place operation on a view, as a Linear returns for sequences, drops the view's hooks.
            base = tensor._base
            if base is not None and base.grad_fn is not None and _same_numbers(base, tensor):
                base.register_hook(watcher)
        return reading


def _same_numbers(base: Tensor, view: Tensor) -> bool:
    return base.numel() == view.numel() and base.is_contiguous() and view.is_contiguous()


class _Watcher:
    """The hook on one output."""

    def __init__(self, reader: LossScale, reading: Reading, output: Tensor, labels: Any) -> None:
        self.reader, self.reading = reader, reading
        self.output: Tensor | None = output
        self.labels = labels.detach().to(output.device) if isinstance(labels, Tensor) else None

    def __call__(self, gradient: Tensor | None) -> None:
        if gradient is not None and self.output is not None and not is_batched(gradient):
            self.reading.offer(partial(self._measure, self.output, gradient.detach()))
        if not torch_internals.graph_may_be_retained():
            self.output = None

    def _measure(self, output: Tensor, gradient: Tensor) -> tuple[float, _Trust]:
        if output.ndim == 0:
            return gradient.item(), _Trust.OWN_LOSS
        shape = output.shape if output.ndim > 1 else torch.Size((len(output), 1))
        rows, width = shape[:-1].numel(), shape[-1]
        gradient = gradient.reshape(rows, width)
        counted = (gradient.amax(1).ne(0) | gradient.amin(1).ne(0)).nonzero()[:, 0]
        if not len(counted):
            return 0.0, _Trust.ZERO
        # An odd stride, so that it does not keep meeting the same position of each sequence.
        chosen = counted[:: (len(counted) // max(_SAMPLED_NUMBERS // width, _LEAST_SAMPLED_ROWS)) | 1]
        tolerance = _TOLERANCE if output.element_size() >= 4 else _HALF_TOLERANCE
        output, gradient = output.reshape(rows, width)[chosen].double(), gradient[chosen].double()
        size = gradient.norm().item()
        if not math.isfinite(size):
            return math.nan, _Trust.EXACT
        fit = self._best_fit(output, gradient, shape, chosen, tolerance)
        if fit is None:
            # The scale at which one row's gradient has norm 1.
            return size / math.sqrt(len(chosen)) * rows, _Trust.ROUGH
        if fit.misfit <= tolerance:
            return fit.weight * rows, _Trust.EXACT
        return abs(fit.weight) * rows, _Trust.NEAR

    def _best_fit(
        self, output: Tensor, gradient: Tensor, shape: torch.Size, chosen: Tensor, tolerance: float
    ) -> Fit | None:
        """An exact fit or, given labels, the nearest plain loss."""
        near: list[Fit] = []
        if self.labels is not None and self.labels.numel() == shape.numel():
            targets = self.labels.reshape(-1, shape[-1])[chosen].double()
            near = [fit for fit in target_fits(output, gradient, targets) if fit.misfit < math.inf]
            if gradient.numel() == 1:
                # One number fits every loss, so earlier batches decide.
                kind = self.reader.last_kind or ("" if targets.item() in (0, 1) else "squared error")
                return min(near, key=lambda fit: fit.kind != kind, default=None)
            near.sort(key=lambda fit: fit.misfit)
            self.reader.last_kind = near[0].kind if near else None
            if near and near[0].misfit <= tolerance:
                return near[0]
        classes = self._classes(shape)
        given = None if classes is None else classes.flatten()[chosen]
        if given is not None and given.min() >= 0 and given.max() < shape[-1] > 1:
            for fit in class_fits(output, gradient, given):
                if fit.misfit <= tolerance:
                    return fit
                if fit.misfit < math.inf and not near:
                    near = [fit]
        for fit in class_fits(output, gradient, None) if shape[-1] > 1 else ():
            if fit.misfit <= _HALF_TOLERANCE:
                if classes is not None and classes.ndim == 2:
                    used, following = gradient.argmin(1), classes.roll(-1, 1).flatten()[chosen]
                    self.reading.labels_are_early = used.equal(following) and not used.equal(given)  # type: ignore[arg-type]
                return fit
        return near[0] if near else None

    def _classes(self, shape: torch.Size) -> Tensor | None:
        """The labels, if they give a class for each row of the output."""
        labels = self.labels
        if labels is None or labels.is_floating_point():
            return None
        if len(shape) == 3 and labels.shape == (shape[0], shape[1] - 1):
            labels = F.pad(labels.long(), (0, 1), value=IGNORED_LABEL)
        return labels.long().reshape(shape[:-1]) if labels.numel() == shape[:-1].numel() else None

"""Reads the loss's scale from the gradient at a model's output, where sg was not given the loss itself.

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
# Later, a model can be so sure that rounding hides which loss it has.
CHECKED_PASSES = 20
_TOLERANCE = 1e-4
# Wide enough for bfloat16 rounding.
_HALF_TOLERANCE = 1e-2
_EARLY_LABELS = (
    "The loss predicts each next token, but conditioned_on was given the current ones. "
    "Use conditioned_on(labels[:, 1:])."
)
_OTHER_LABELS = (
    "The labels given to conditioned_on are not those of the loss. Give both the same, in one order."
)


class Trust(IntEnum):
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
        self._scale: Tensor | float | None = stated
        self._trust = Trust.UNREAD
        self._pass: int | None = None
        self.wrong_labels: str | None = None
        """How the loss's labels differ from those that were given."""
        self.is_unknown = False
        """Whether the loss is none of the usual ones."""
        self.counted_labels: Tensor | None = None
        """The labels, with those that the loss masks out marked as ignored, if it masks any."""

    @property
    def value(self) -> float:
        """A positive figure, for a caller that reads once and keeps it."""
        return abs(float(self._scale)) if self._scale and math.isfinite(self._scale) else 1.0

    def take(self) -> Tensor | float | None:
        """Zero for a loss with no gradient, NaN after an overflow, None if no output had a gradient."""
        # All cuts use the same figure, whatever later passes through a returned hidden state.
        self._trust = Trust.EXACT
        return self._scale

    def offer(self, measure: Callable[[], tuple[Tensor | float, Trust]]) -> None:
        if self._pass != torch_internals.running_pass():
            self._pass, self._trust = torch_internals.running_pass(), Trust.UNREAD
        if self._trust < Trust.EXACT:
            scale, trust = measure()
            if trust > self._trust:
                self._scale, self._trust = scale, trust


class LossScale:
    """Reads the scale in each backward pass."""

    passes = 0

    def __init__(self) -> None:
        self.last_kind: str | None = None
        # Tried now, so that its trial does not run inside the user's backward pass.
        _ = torch_internals.EARLY_RELEASE.obstacle

    def watch(self, output: Any, labels: Any, stated: float | None = None) -> Reading:
        """A reading that is filled in as soon as a gradient reaches a tensor in `output`."""
        reading = Reading(stated)
        self.passes += 1
        for tensor in tensors_in(output) if stated is None else ():
            if tensor.requires_grad and tensor.is_floating_point():
                fitter = _Fitter(
                    self, reading, labels.detach().to(tensor.device) if isinstance(labels, Tensor) else None
                )
                watch_gradient(tensor, reading, fitter.measure, tensor.detach())
        return reading


Measure = Callable[[Tensor, Tensor], tuple[Tensor | float, Trust]]


def watch_gradient(tensor: Tensor, reading: Reading, measure: Measure, kept: Tensor) -> None:
    """Offer `reading` `measure(kept, gradient)` for each gradient that reaches `tensor`."""
    held = [kept]

    def hook(gradient: Tensor | None) -> None:
        if gradient is not None and held and not is_batched(gradient):
            reading.offer(partial(measure, held[0], gradient.detach()))
        if not torch_internals.graph_may_be_retained():
            held.clear()

    tensor.register_hook(hook)
    # An in-place operation on a view, as a Linear returns for sequences, drops the view's hooks.
    base = tensor._base
    if base is not None and base.grad_fn is not None and _same_numbers(base, tensor):
        base.register_hook(hook)


def _same_numbers(base: Tensor, view: Tensor) -> bool:
    return base.numel() == view.numel() and base.is_contiguous() and view.is_contiguous()


class _Fitter:
    """Compares the gradient at one output with those of the usual losses."""

    def __init__(self, reader: LossScale, reading: Reading, labels: Tensor | None) -> None:
        self.reader, self.reading, self.labels = reader, reading, labels

    def measure(self, output: Tensor, gradient: Tensor) -> tuple[float, Trust]:
        if output.ndim == 0:
            return gradient.item(), Trust.OWN_LOSS
        shape = output.shape if output.ndim > 1 else torch.Size((len(output), 1))
        rows, width = shape[:-1].numel(), shape[-1]
        gradient = gradient.reshape(rows, width)
        whole, masked = output.reshape(rows, width), gradient.amax(1).eq(0) & gradient.amin(1).eq(0)
        counted = (~masked).nonzero()[:, 0]
        if not len(counted):
            return 0.0, Trust.ZERO
        # An odd stride, so that it does not keep meeting the same position of each sequence.
        chosen = counted[:: (len(counted) // max(_SAMPLED_NUMBERS // width, _LEAST_SAMPLED_ROWS)) | 1]
        tolerance = _TOLERANCE if output.element_size() >= 4 else _HALF_TOLERANCE
        output, gradient = whole[chosen].double(), gradient[chosen].double()
        size = gradient.norm().item()
        if not math.isfinite(size):
            return math.nan, Trust.EXACT
        fit = self._best_fit(output, gradient, shape, chosen, tolerance)
        is_known = fit is not None and fit.misfit <= 10 * tolerance
        if is_known and len(counted) < rows:
            is_known = self._follow_mask(whole, masked, shape)
        self.reading.is_unknown = not is_known and self.reader.passes <= CHECKED_PASSES
        if fit is None:
            # The scale at which one row's gradient has norm 1.
            return size / math.sqrt(len(chosen)) * rows, Trust.ROUGH
        if fit.misfit <= tolerance:
            return fit.weight * rows, Trust.EXACT
        return abs(fit.weight) * rows, Trust.NEAR

    def _follow_mask(self, output: Tensor, masked: Tensor, shape: torch.Size) -> bool:
        """Whether the labels can be made to say which rows have no gradient. Only classes can be ignored."""
        labels, classes = self.labels, self._classes(shape)
        if labels is None or classes is None:
            fits = labels is not None and labels.numel() == output.numel()
            return not fits or labels.reshape(output.shape)[masked].eq(output[masked]).all().item() is True  # type: ignore[union-attr]
        counted = classes.masked_fill(masked.view_as(classes), IGNORED_LABEL)
        self.reading.counted_labels = (
            counted.view_as(labels) if counted.numel() == labels.numel() else counted
        )
        return True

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
                used = gradient.argmin(1)
                if classes is not None and given is not None and (used != given)[given >= 0].any():
                    is_early = classes.ndim == 2 and used.equal(classes.roll(-1, 1).flatten()[chosen])
                    self.reading.wrong_labels = _EARLY_LABELS if is_early else _OTHER_LABELS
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

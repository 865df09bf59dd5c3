"""Compares the gradient at a model's output with the gradients of the usual losses."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor


class Fit(NamedTuple):
    """The gradient is `weight` times that of one row's loss of this `kind`, but for the share `misfit`."""

    kind: str
    weight: float
    misfit: float


def target_fits(output: Tensor, gradient: Tensor, targets: Tensor) -> Iterator[Fit]:
    """The losses whose labels have the output's shape."""
    width = output.shape[1]
    probabilities = _within_unit(targets)
    if probabilities:
        yield _fit("binary cross-entropy", gradient, (output.sigmoid() - targets) / width)
    yield _fit("squared error", gradient, (output - targets) * (2 / width))
    if probabilities and _within_unit(output):
        variance = (output * (1 - output)).clamp_min(1e-12)
        yield _fit("binary cross-entropy of probabilities", gradient, (output - targets) / variance / width)
    if probabilities and width > 1:
        yield _fit("soft cross-entropy", gradient, output.softmax(1) * targets.sum(1, keepdim=True) - targets)


def class_fits(output: Tensor, gradient: Tensor, classes: Tensor | None) -> Iterator[Fit]:
    """The losses with one class for each row. Without `classes`, the gradient's signs tell them."""
    known = classes is not None
    classes = gradient.argmin(1) if classes is None else classes
    right = torch.zeros_like(output).scatter_(1, classes[:, None], 1.0)
    # The wrong classes alone, because p - 1 loses its digits once the model is sure.
    wrong = 1 - right if known else (gradient > 0).to(output.dtype)
    observed, expected = gradient * wrong, output.softmax(1) * wrong
    # A single number is proportional to anything, so it must at least be balanced by the right class.
    if known or wrong.sum() > 1 or gradient.sum().abs() < 0.01 * observed.sum():
        yield _fit("cross-entropy", observed, expected)
    yield _fit("log-likelihood", gradient, -right)
    if _within_unit(output):
        yield _fit("log-likelihood of probabilities", gradient, -right / output.clamp_min(1e-30))
    if known and wrong.sum() > 2:
        # Smoothing takes a constant from each wrong class, which centring removes.
        centred = [each - wrong * each.sum() / wrong.sum() for each in (observed, expected)]
        yield _fit("smoothed cross-entropy", *centred)
    if wrong.sum() > len(classes.unique()):
        yield _fit_by_class("weighted cross-entropy", observed, expected, classes)
    yield _fit_by_class("weighted log-likelihood", gradient, -right, classes)


def _fit(kind: str, observed: Tensor, unit: Tensor) -> Fit:
    weight = observed.abs().sum() / unit.abs().sum() * (observed * unit).sum().sign()
    return Fit(kind, weight.item(), _misfit(observed, weight * unit))


def _fit_by_class(kind: str, observed: Tensor, unit: Tensor, classes: Tensor) -> Fit:
    """Each class has a weight of its own, and the rows' mean weight is the loss's."""
    observed_sums, unit_sums = (
        each.new_zeros(each.shape[1]).index_add_(0, classes, each.abs().sum(1)) for each in (observed, unit)
    )
    weights = (observed_sums / unit_sums)[classes]
    return Fit(kind, weights.mean().item(), _misfit(observed, weights[:, None] * unit))


def _misfit(observed: Tensor, fitted: Tensor) -> float:
    misfit = ((observed - fitted).abs().sum() / observed.abs().sum()).item()
    return misfit if math.isfinite(misfit) and fitted.any() else math.inf


def _within_unit(values: Tensor) -> bool:
    return bool(values.min() >= 0 and values.max() <= 1)

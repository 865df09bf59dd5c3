"""What a predictor is told about the place where it works."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from sg.errors import UsageError
from sg.losses import IGNORED_LABEL


@dataclass(frozen=True)
class Site:
    """One tensor at one cut. `shape` is the example's; batch size and lengths may differ later."""

    cut: str
    shape: tuple[int, ...]
    feature_axis: int = -1
    num_classes: int | None = None
    regression_width: int | None = None
    per_token: bool = False
    """Whether each position of a sequence has a label of its own."""
    readout: Tensor | None = field(default=None, repr=False, compare=False)
    """The model's output weights, one row for each class, where it has such a layer."""

    @property
    def features(self) -> int:
        return self.shape[self.feature_axis] if len(self.shape) > 1 else 1

    @property
    def is_map(self) -> bool:
        return len(self.shape) > 2 and self.feature_axis == 1

    @property
    def labelled(self) -> bool:
        return self.num_classes is not None or self.regression_width is not None

    @property
    def sample_size(self) -> int:
        """How many numbers share one term of the loss."""
        return math.prod(self.shape[2 if self.per_token else 1 :])

    def aligned(self, labels: Any, activation: Tensor) -> Tensor:
        """`labels` with one class, or one row of numbers, for each sample or token of `activation`."""
        if not isinstance(labels, Tensor):
            raise UsageError(
                f"The predictor at cut '{self.cut}' needs the labels as a tensor: run the forward pass "
                "inside `with net.conditioned_on(y):`, or call `net.eval()` first."
            )
        rows = activation.shape[: 2 if self.per_token else 1]
        labels = labels.detach().to(activation.device)
        if self.regression_width is None and not labels.is_floating_point():
            if self.per_token and labels.shape == (rows[0], rows[1] - 1):
                labels = F.pad(labels, (0, 1), value=IGNORED_LABEL)
            if labels.shape in (rows, (*rows, 1)):
                return labels.reshape(rows).long()
            wanted = tuple(rows)
        else:
            wanted = (*rows, self.regression_width or self.num_classes or 1)
            if labels.shape[: len(rows)] == rows and labels.numel() == math.prod(wanted):
                return labels.reshape(wanted).to(activation.dtype)
        raise UsageError(
            f"The predictor at cut '{self.cut}' needs labels of shape {wanted} for its activation of shape "
            f"{tuple(activation.shape)}, but got {labels.dtype} labels of shape {tuple(labels.shape)}."
        )

    def explain(self, labels: Tensor | None) -> None:
        """After an IndexError, name the label at fault. Looking beforehand would make a GPU's host wait."""
        if labels is None or labels.is_floating_point() or self.num_classes is None:
            return
        wrong = labels[(labels != IGNORED_LABEL) & ((labels < 0) | (labels >= self.num_classes))]
        if len(wrong):
            raise UsageError(
                f"The predictor at cut '{self.cut}' got the label {int(wrong[0])}. Labels run from 0 to "
                f"{self.num_classes - 1}, with {IGNORED_LABEL} for one to ignore."
            )

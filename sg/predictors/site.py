"""What a predictor is told about the place where it works."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from sg.errors import UsageError
from sg.losses import IGNORED_LABEL
from sg.predictors.outputs import Output
from sg.predictors.side_inputs import Padding

# Past this many classes, a trained row for each would outweigh the model.
LARGE_VOCABULARY = 1024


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
    shares_readout: bool = False
    """Whether heads end in those weights unless told otherwise."""
    final_norm: nn.Module | None = field(default=None, repr=False, compare=False)
    """With that, a copy of the model's last norm."""
    outputs: tuple[Output, ...] = ()
    """What a head must make for the user's loss. With none, a head uses the default loss of the labels."""
    side_inputs: Mapping[str, tuple[int, ...]] = field(default_factory=dict, repr=False, compare=False)
    """The example's shape of each."""
    padding: Padding | None = None
    default_loss_fits: bool = True
    """False if no head can run the user's loss, and the default loss of the labels is unlike it."""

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
    def has_head(self) -> bool:
        return (self.labelled and self.default_loss_fits) or bool(self.outputs)

    @property
    def normalizes(self) -> bool:
        """Whether a head normalises its input."""
        return self.regression_width is None

    @property
    def labels_output(self) -> Output:
        """The output that the default loss compares with the labels."""
        shape = (*self.shape[: 2 if self.per_token else 1], self.regression_width or self.num_classes or 1)
        return Output(0, shape, "aligned" if self.per_token else "pooled")

    @property
    def positions(self) -> tuple[int, ...]:
        """The example's sizes of all axes but the batch and the features."""
        return self.shape[2:] if self.is_map else self.shape[1:-1]

    @property
    def sample_size(self) -> int:
        """How many numbers share one term of the loss."""
        return math.prod(self.shape[2 if self.per_token else 1 :])

    def terms(self, activation: Tensor) -> int:
        """How many terms a mean loss has for it: samples, or positions where each has an output."""
        if self.outputs and self.outputs[0].layout == "aligned":
            return activation.numel() // self.features
        return activation.shape[: 2 if self.per_token else 1].numel()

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

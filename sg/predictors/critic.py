"""The critic: the gradient of a small head's loss."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from einops import rearrange, reduce
from torch import Tensor, nn

from sg.errors import UsageError
from sg.predictors.site import Site

_POOLS: dict[int, type[nn.Module]] = {
    3: nn.AdaptiveAvgPool1d,
    4: nn.AdaptiveAvgPool2d,
    5: nn.AdaptiveAvgPool3d,
}


class Critic(nn.Module):
    """Predicts the task's loss from the activation with a small head, and differentiates that.

    The head learns to match the gradient that arrives from the next stage and, with weight `label_weight`,
    to lower its own loss. Maps are pooled to at most `grid` cells a side. `hidden=0` makes the head linear.
    """

    conditioned = True

    def __init__(self, site: Site, hidden: int = 128, label_weight: float = 1.0, grid: int = 4) -> None:
        super().__init__()
        outputs = site.regression_width or site.num_classes
        if outputs is None:
            raise UsageError(
                f"The critic at cut '{site.cut}' needs labels: give num_classes or regression=True."
            )
        if hidden < 0 or grid < 1 or label_weight < 0:
            raise UsageError("A critic needs hidden >= 0, grid >= 1 and label_weight >= 0.")
        self.label_weight = label_weight
        self.regression = site.regression_width is not None
        self.per_token = site.per_token
        cells = [min(grid, side) for side in site.shape[2:]] if site.is_map else []
        self.cells = cells
        self.pool = _POOLS[len(site.shape)](cells) if cells else None
        width = site.features * torch.Size(cells).numel()
        # A regression target may depend on the activation's size, which a norm would hide.
        self.norm = (
            nn.LayerNorm(width, elementwise_affine=False) if not self.regression and width > 2 else None
        )
        self.direct = nn.Linear(width, outputs)
        self.deep = None
        if hidden:
            self.deep = nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, outputs))

    def forward(self, activation: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Each sample's gradient, and each sample's loss."""
        learning = torch.is_grad_enabled()
        with torch.enable_grad():
            if not activation.requires_grad:
                activation = activation.detach().requires_grad_()
            losses = self.losses(activation, labels)
            (gradient,) = torch.autograd.grad(losses.sum(), activation, create_graph=learning)
        return gradient, losses

    def error_weight(self, activation: Tensor) -> Tensor | float:
        """The gradient through a norm grows as the activation shrinks. This undoes that."""
        if self.norm is None:
            return 1.0
        return activation.square().mean(tuple(range(1 + self.per_token, activation.ndim)), keepdim=True)

    def losses(self, activation: Tensor, labels: Tensor) -> Tensor:
        return sample_losses(self.output(activation), labels, self.regression)

    def output(self, activation: Tensor) -> Tensor:
        features = self._summary(activation)
        if self.norm is not None:
            features = self.norm(features)
        return self.direct(features) if self.deep is None else self.direct(features) + self.deep(features)

    def _summary(self, activation: Tensor) -> Tensor:
        """One row of features for each label."""
        if self.pool is not None:
            pooled = self.pool(activation) if activation.is_cpu else repeatable_pool(activation, self.cells)
            return rearrange(pooled, "batch ... -> batch (...)")
        if self.per_token:
            return rearrange(activation, "batch time features -> (batch time) features")
        if activation.ndim > 2:
            return reduce(activation, "batch ... features -> batch features", "mean")
        return activation if activation.ndim == 2 else activation.unsqueeze(1)


def repeatable_pool(maps: Tensor, cells: Sequence[int]) -> Tensor:
    """Adaptive average pooling as matrix products. On CUDA, PyTorch's own adds gradients in any order."""
    for count in cells:
        size = maps.shape[2]
        # Each position's start less each cell's, in units in which both are whole numbers.
        starts = torch.arange(0, size * count, count, device=maps.device)
        offsets = starts.unsqueeze(1) - torch.arange(0, size * count, size, device=maps.device)
        overlaps = ((offsets > -count) & (offsets < size)).to(maps.dtype)
        maps = maps.movedim(2, -1) @ overlaps / overlaps.sum(0)
    return maps


def sample_losses(output: Tensor, labels: Tensor, regression: bool) -> Tensor:
    """The default loss for each sample or token."""
    rows = rearrange(output, "... width -> (...) width") if output.ndim > 1 else output.unsqueeze(1)
    if regression:
        return reduce((rows - labels.reshape(rows.shape)).square(), "rows width -> rows", "mean")
    labels = labels.reshape(rows.shape) if labels.is_floating_point() else labels.flatten().long()
    return F.cross_entropy(rows, labels, reduction="none")

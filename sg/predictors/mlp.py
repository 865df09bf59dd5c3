"""The multi-layer predictor."""

import torch.nn.functional as F
from torch import Tensor, nn

from sg.errors import UsageError
from sg.predictors.labels import LabelCode
from sg.predictors.regressor import Regressor, zeroed
from sg.predictors.site import Site


class MLP(Regressor):
    """`depth` hidden layers with ReLU, applied at each position of a map or sequence."""

    def __init__(
        self,
        site: Site,
        hidden: int = 256,
        depth: int = 1,
        conditioned: bool = True,
        batch_norm: bool = False,
        normalize: bool = True,
    ) -> None:
        super().__init__(site, conditioned, normalize)
        if hidden < 1 or not 1 <= depth <= 64:
            raise UsageError(
                f"A predictor needs hidden >= 1 and a depth of 1 to 64, not {hidden} and {depth}."
            )
        widths = [site.features] + [hidden] * (depth - 1)
        self.layers = nn.ModuleList(self.make_layer(width, hidden) for width in widths)
        self.norms = nn.ModuleList(_BatchNorm(hidden) if batch_norm else nn.Identity() for _ in widths)
        self.last = zeroed(self.make_layer(hidden, site.features))
        self.label = LabelCode(site, hidden, std=0.5) if self.conditioned else None
        self.scale = self.output_scale(hidden)

    def output_scale(self, fan_in: int) -> float:
        return self.gain / fan_in**0.5 if self.normalize else 1.0

    def make_layer(self, inputs: int, outputs: int) -> nn.Module:
        return nn.Linear(inputs, outputs)

    def regress(self, features: Tensor, labels: Tensor | None) -> Tensor:
        if self.normalize and features.shape[1:].numel() > 2:
            features = F.layer_norm(features, features.shape[1 if self.is_map else -1 :])
        for index, (layer, norm) in enumerate(zip(self.layers, self.norms, strict=True)):
            features = layer(features)
            if index == 0 and self.label is not None:
                features = features + self.label(labels, features.ndim)
            features = norm(features).relu_()
        return self.last(features) * self.scale


class _BatchNorm(nn.BatchNorm1d):
    """Over the last axis. A predictor only ever runs in training, so it keeps no statistics."""

    def __init__(self, features: int) -> None:
        super().__init__(features, track_running_stats=False)

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(features.flatten(0, -2)).reshape(features.shape)

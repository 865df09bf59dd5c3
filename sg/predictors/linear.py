"""The linear predictor."""

import torch
from torch import Tensor, nn

from sg.predictors.labels import LabelCode
from sg.predictors.regressor import Regressor, zeroed
from sg.predictors.site import Site


class Linear(Regressor):
    """A linear function of the activation and the label, applied at each position of a map or sequence."""

    def __init__(self, site: Site, conditioned: bool = True, normalize: bool = True) -> None:
        super().__init__(site, conditioned, normalize)
        self.layer = zeroed(nn.Linear(site.features, site.features, bias=not self.conditioned))
        self.label = LabelCode(site, site.features, std=0.0, gain=self.gain) if self.conditioned else None
        self.scale = self.output_scale(site.features)

    def regress(self, features: Tensor, labels: Tensor | None) -> Tensor:
        if self.label is None:
            return self.layer(features) * self.scale
        return torch.add(self.label(labels, features.ndim), self.layer(features), alpha=self.scale)

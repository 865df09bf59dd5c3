"""The linear predictor."""

from typing import Any

import torch
from torch import Tensor, nn

from sg.predictors.labels import LabelCode
from sg.predictors.regressor import Regressor, zeroed
from sg.predictors.site import Site

# The activation's weights each see every sample, and so move faster than a label's. Tuned on validation data.
_ACTIVATION_SHARE = 0.2


class Linear(Regressor):
    """A linear function of the activation and the label, applied at each position of a map or sequence."""

    def __init__(self, site: Site, conditioned: bool = True, normalize: bool = True) -> None:
        super().__init__(site, conditioned, normalize)
        self.layer = zeroed(nn.Linear(site.features, site.features, bias=False))
        self.label = LabelCode(site, site.features, std=0.0, gain=self.gain) if self.conditioned else None
        self.bias = None if self.conditioned else nn.Parameter(torch.zeros(site.features))

    def regress(self, features: Tensor, labels: Tensor | None) -> Tensor:
        offset: Any = self.bias if self.label is None else self.label(labels, features.ndim)
        if not self.normalize:
            return self.layer(features) + offset
        # Dividing after the product spares a normalised copy of the activation, which backward would keep.
        length = (
            torch.linalg.vector_norm(features, dim=-1, keepdim=True).clamp_min(1e-3)
            if features.shape[-1] > 2
            else features.new_ones(())
        )
        return torch.addcmul(offset, self.layer(features), (_ACTIVATION_SHARE * self.gain) / length)

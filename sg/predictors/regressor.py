"""What the predictors that regress the gradient directly have in common."""

from torch import Tensor, nn

from sg.predictors.base import NO_CONTEXT, Context, Predictor
from sg.predictors.site import Site

# One sample's gradient has a norm near 1, so its entries shrink as it grows. Adam's steps do not, so the
# output is scaled instead. The factor was tuned on held-out Fashion-MNIST images.
_GAIN = 48.0


class Regressor(Predictor):
    """Subclasses define `regress`, on features along the last axis. `normalize=False` is the papers' form."""

    def __init__(self, site: Site, conditioned: bool, normalize: bool) -> None:
        super().__init__()
        self.conditioned = conditioned and site.labelled
        self.normalize = normalize
        self.is_map = site.is_map
        self.gain = _GAIN / site.sample_size**0.5 if normalize else 1.0

    def forward(self, activation: Tensor, labels: Tensor | None, context: Context = NO_CONTEXT) -> Tensor:
        features = activation if activation.ndim > 1 else activation.reshape(-1, 1)
        if self.is_map:
            return self.regress(features.movedim(1, -1), labels).movedim(-1, 1)
        gradient = self.regress(features, labels)
        return gradient if activation.ndim > 1 else gradient.reshape(activation.shape)

    def regress(self, features: Tensor, labels: Tensor | None) -> Tensor:
        raise NotImplementedError

    def error_weight(self, activation: Tensor) -> float:
        return self.gain**-2


def zeroed(layer: nn.Module) -> nn.Module:
    """A last layer starts at zero, so that an untrained predictor moves nothing."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer

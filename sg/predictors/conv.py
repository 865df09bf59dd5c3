"""The convolutional predictor."""

from torch import Tensor, nn

from sg.errors import UsageError
from sg.predictors.blocks import CONVOLUTIONS
from sg.predictors.mlp import MLP
from sg.predictors.site import Site


class Conv(MLP):
    """`depth` hidden convolutions that keep the map's size. The label adds a bias to each channel."""

    def __init__(
        self,
        site: Site,
        hidden: int | None = None,
        depth: int = 1,
        kernel: int = 3,
        conditioned: bool = True,
        batch_norm: bool = False,
        normalize: bool = True,
    ) -> None:
        if len(site.shape) not in CONVOLUTIONS:
            raise UsageError(
                f"A conv predictor needs a feature map or a sequence, but cut '{site.cut}' has shape "
                f"{site.shape}. Use linear, mlp or critic there."
            )
        if kernel < 1 or kernel % 2 == 0:
            raise UsageError(f"A conv predictor's kernel must be odd and positive, not {kernel}.")
        self.convolution, self.kernel = CONVOLUTIONS[len(site.shape)], kernel
        hidden = site.features if hidden is None else hidden
        super().__init__(site, hidden, depth, conditioned, batch_norm, normalize)
        self.scale = self.output_scale(hidden * kernel ** (len(site.shape) - 2))

    def make_layer(self, inputs: int, outputs: int) -> nn.Module:
        return _ChannelsLast(self.convolution(inputs, outputs, self.kernel, padding=self.kernel // 2))


class _ChannelsLast(nn.Module):
    def __init__(self, convolution: nn.Module) -> None:
        super().__init__()
        self.convolution = convolution

    def forward(self, features: Tensor) -> Tensor:
        return self.convolution(features.movedim(-1, 1)).movedim(1, -1)

"""The convolutional network of Jaderberg et al. (2017)."""

from collections.abc import Sequence

from torch import nn

from sg.data.checks import require_integer
from sg.models.staged import MAX_DEPTH, StagedModel, image_shape, require_room, require_sizes

SMALLEST_MAP = 4


class CNN(StagedModel):
    """`layers - 1` hidden layers (5 x 5 convolution, BatchNorm, ReLU, 3 x 3 pooling), then a linear head.

    The first layer pools by maximum and the others by average. Pooling halves the feature maps as long as
    that leaves them at least 4 x 4, and keeps their size from then on.
    """

    def __init__(
        self, input_shape: Sequence[int], num_outputs: int, layers: int = 3, channels: int = 128
    ) -> None:
        super().__init__()
        inputs, height, width = image_shape("cnn", input_shape)
        require_integer("model.layers", layers, 2, MAX_DEPTH)
        require_sizes(channels=channels, num_outputs=num_outputs)
        require_room(25 * channels * (inputs + (layers - 2) * channels))

        for index in range(1, layers):
            stride = 2 if (min(height, width) + 1) // 2 >= SMALLEST_MAP else 1
            layer = nn.Sequential(
                nn.Conv2d(inputs, channels, 5, padding=2, bias=False),
                nn.BatchNorm2d(channels),
                nn.ReLU(inplace=True),
                nn.MaxPool2d(3, stride, padding=1)
                if index == 1
                else nn.AvgPool2d(3, stride, padding=1, count_include_pad=False),
            )
            self.add_module(f"layer{index}", layer)
            inputs, height, width = channels, (height - 1) // stride + 1, (width - 1) // stride + 1
        features = channels * height * width
        require_room(features * num_outputs)
        self.add_module("head", nn.Sequential(nn.Flatten(), nn.Linear(features, num_outputs)))

"""A residual network for small images, after He et al. (2016)."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from sg.data.checks import require_integer
from sg.models.staged import MAX_DEPTH, StagedModel, image_shape, require_room, require_sizes


def _normalised_convolution(inputs: int, outputs: int, kernel: int, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs)]


class ResidualBlock(nn.Module):
    """Two 3 x 3 convolutions beside a shortcut. A block that widens the maps also halves their size."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = 1 if inputs == outputs else 2
        self.residual = nn.Sequential(
            *_normalised_convolution(inputs, outputs, 3, stride),
            nn.ReLU(inplace=True),
            *_normalised_convolution(outputs, outputs, 3),
        )
        self.shortcut = (
            nn.Identity()
            if stride == 1
            else nn.Sequential(*_normalised_convolution(inputs, outputs, 1, stride))
        )

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.residual(x) + self.shortcut(x), inplace=True)


class ResNet(StagedModel):
    """A stem, `blocks` blocks in three groups of 1, 2 and 4 times `width` channels, and a pooled head."""

    def __init__(
        self, input_shape: Sequence[int], num_outputs: int, blocks: int = 8, width: int = 16
    ) -> None:
        super().__init__()
        inputs, _, _ = image_shape("resnet", input_shape)
        require_integer("model.blocks", blocks, 1, MAX_DEPTH)
        require_sizes(width=width, num_outputs=num_outputs)
        widths = [width * 2 ** (3 * index // blocks) for index in range(blocks)]
        require_room(sum(18 * channels**2 for channels in widths) + widths[-1] * num_outputs)

        self.add_module(
            "stem", nn.Sequential(*_normalised_convolution(inputs, width, 3), nn.ReLU(inplace=True))
        )
        for index, channels in enumerate(widths, start=1):
            self.add_module(f"block{index}", ResidualBlock(width, channels))
            width = channels
        self.add_module(
            "head", nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, num_outputs))
        )

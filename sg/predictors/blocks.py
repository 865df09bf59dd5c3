"""Layers that let a head look beyond one position. All can be differentiated twice."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sg.predictors.site import Site

CONVOLUTIONS = {3: nn.Conv1d, 4: nn.Conv2d, 5: nn.Conv3d}
_CODE_WIDTH, _HEAD_WIDTH = 64, 16
_SLOW_GAIN = 0.25


def sinusoids(values: Tensor, shortest: float = 1.0, longest: float = 1000.0) -> Tensor:
    """Sines and cosines of each value, on a new last axis."""
    scales = torch.logspace(
        math.log10(shortest), math.log10(longest), _CODE_WIDTH // 2, dtype=values.dtype, device=values.device
    )
    angles = values.unsqueeze(-1) / scales
    return torch.cat([angles.sin(), angles.cos()], -1)


class SlowLinear(nn.Linear):
    """Its weights are stored larger than they act, so that Adam's steps change it less."""

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(features) * _SLOW_GAIN


@torch.no_grad()
def slow_down(module: nn.Module) -> None:
    """Make its linear layers slow ones that compute the same."""
    for layer in module.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = SlowLinear
            for parameter in layer.parameters():
                parameter.div_(_SLOW_GAIN)


class Positions(nn.Module):
    """A learned code of each position's distance from the first real one and, if asked, from the last."""

    def __init__(self, width: int, both_ends: bool) -> None:
        super().__init__()
        self.forwards = nn.Linear(_CODE_WIDTH, width)
        self.backwards = nn.Linear(_CODE_WIDTH, width, bias=False) if both_ends else None

    def forward(self, length: int, mask: Tensor | None) -> Tensor:
        real = self.forwards.weight.new_ones(1, length) if mask is None else mask.to(self.forwards.weight)
        before = real.cumsum(1)
        code = self.forwards(sinusoids(before, 0.5, 200))
        if self.backwards is None:
            return code
        return code + self.backwards(sinusoids(before[:, -1:] - before, 0.5, 200))


class Attention(nn.Module):
    def __init__(self, width: int, causal: bool = False) -> None:
        super().__init__()
        self.causal, self.heads = causal, min(max(width // _HEAD_WIDTH, 1), 8)
        inner = self.heads * max(width // self.heads, _HEAD_WIDTH)
        self.query, self.key, self.value = (nn.Linear(width, inner) for _ in range(3))
        self.output = nn.Linear(inner, width)

    def forward(self, queries: Tensor, source: Tensor, mask: Tensor | None) -> Tensor:
        query, key, value = (
            each.unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for each in (self.query(queries), self.key(source), self.value(source))
        )
        # Written out, since PyTorch's fused kernels have no second derivative.
        scores = query @ key.mT * query.shape[-1] ** -0.5
        lowest = torch.finfo(scores.dtype).min
        if mask is not None:
            scores = scores.masked_fill(~mask[:, None, None], lowest)
        if self.causal:
            later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
            scores = scores.masked_fill(later, lowest)
        return self.output((scores.softmax(-1) @ value).transpose(1, 2).flatten(2))


class Lookup(nn.Module):
    """Gives each position of an output, such as a target sequence, what it attends to in the activation."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.wanted, self.offered = Positions(width, both_ends=False), Positions(width, both_ends=True)
        self.attention = Attention(width)

    def forward(self, source: Tensor, length: int, mask: Tensor | None) -> Tensor:
        queries = self.wanted(length, None)
        source = _normalized(source) + self.offered(source.shape[1], mask)
        return self.attention(queries, source, mask) + 0.1 * queries


class TransformerBlock(nn.Module):
    def __init__(self, width: int, causal: bool) -> None:
        super().__init__()
        self.positions, self.attention = Positions(width, both_ends=False), Attention(width, causal)
        self.mlp = DenseBlock(width)

    def forward(self, features: Tensor, mask: Tensor | None) -> Tensor:
        tokens = features.flatten(1, -2)
        placed = _normalized(tokens) + self.positions(tokens.shape[1], mask)
        return self.mlp(tokens + self.attention(placed, placed, mask), mask).view_as(features)


class ConvBlock(nn.Module):
    def __init__(self, width: int, ndim: int) -> None:
        super().__init__()
        self.first, self.second = (CONVOLUTIONS[ndim](width, width, 3, padding=1) for _ in range(2))

    def forward(self, maps: Tensor, mask: Tensor | None) -> Tensor:
        return maps + self.second(self.first(F.layer_norm(maps, maps.shape[1:])).relu())


class DenseBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, features: Tensor, mask: Tensor | None) -> Tensor:
        return features + self.second(F.gelu(self.first(_normalized(features))))


def block_for(site: Site, causal: bool) -> nn.Module:
    """A residual block of the kind and width that works on such an activation."""
    if site.is_map:
        return ConvBlock(site.features, len(site.shape))
    return TransformerBlock(site.features, causal) if len(site.shape) > 2 else DenseBlock(site.features)


class SideCode(nn.Module):
    """A learned function of a side input that has a number, or a row of numbers, for each sample."""

    def __init__(self, shape: tuple[int, ...], width: int) -> None:
        super().__init__()
        self.is_number = math.prod(shape[1:]) == 1
        self.layer = nn.Linear(_CODE_WIDTH if self.is_number else math.prod(shape[1:]), width)

    def forward(self, values: Tensor) -> Tensor:
        rows = values.reshape(len(values), -1).to(self.layer.weight)
        # Timesteps may run from 0 to 1 or to 1,000.
        return self.layer(sinusoids(rows[:, 0], 0.1, 1000) if self.is_number else rows)


def _normalized(features: Tensor) -> Tensor:
    return F.layer_norm(features, features.shape[-1:]) if features.shape[-1] > 2 else features

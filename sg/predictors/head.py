"""A small network from an activation to one of the model's outputs."""

import copy
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange, reduce
from torch import Tensor, nn

from sg.errors import UsageError
from sg.predictors.base import Context
from sg.predictors.blocks import CONVOLUTIONS, Lookup, slow_down
from sg.predictors.input_norm import input_norm, is_own_leaf
from sg.predictors.outputs import Output
from sg.predictors.site import Site

_POOLS: dict[int, type[nn.Module]] = {
    3: nn.AdaptiveAvgPool1d,
    4: nn.AdaptiveAvgPool2d,
    5: nn.AdaptiveAvgPool3d,
}

_MOST_SUBPIXELS = 4
"""Along an axis. A finer output is interpolated from those."""


class Head(nn.Module):
    """A linear layer plus one with a hidden layer, on the activation's features for each row of `output`."""

    # These defaults also serve a head that 0.1.0 pickled.
    target: Output | None = None
    shares_readout = skips_norm = False
    subpixels: Sequence[int] = ()
    """For a head from a map to a finer one: how many outputs each position gives along each axis."""
    readout: Tensor

    def __init__(self, site: Site, output: Output, hidden: int, grid: int, share_readout: bool) -> None:
        super().__init__()
        self.target, self.is_map, self.example_sizes = output, site.is_map, site.positions
        self.per_token = output.layout == "aligned"
        pools = site.is_map and output.layout == "pooled"
        self.cells = [min(grid, side) for side in site.shape[2:]] if pools else []
        self.pool = _POOLS[len(site.shape)](self.cells) if self.cells else None
        width, outputs = site.features * math.prod(self.cells), output.width
        if share_readout:
            if site.readout is None or len(site.readout) != outputs:
                raise UsageError("share_readout needs a model that ends in a linear layer over the classes.")
            outputs = site.readout.shape[1]
        # A regression target may depend on the activation's size, which a norm would hide.
        self.norm: nn.Module | None = None
        if site.normalizes and width > 2:
            self.norm = nn.LayerNorm(width, elementwise_affine=False)
        first: Any = nn.Linear
        second: Any = nn.Linear
        if not share_readout and (subpixels := _subpixels(site, output)):
            # A head that blurs its output teaches the stage to drop the detail that the model needs.
            self.subpixels = subpixels
            convolution = CONVOLUTIONS[len(site.shape)]
            first, second = (
                partial(convolution, kernel_size=3, padding=1),
                partial(convolution, kernel_size=1),
            )
            outputs, hidden = outputs * math.prod(self.subpixels), math.ceil(hidden / 4)
            self.norm = self.norm and nn.GroupNorm(1, width, affine=False)
        self.direct = first(width, outputs)
        self.deep = (
            nn.Sequential(first(width, hidden), nn.ReLU(), second(hidden, outputs)) if hidden else None
        )
        if output.layout == "attended":
            self.lookup = Lookup(width)
        if share_readout:
            self._share_readout(site)
        if output.layout == "attended":
            # At full speed its attention does the task alone, and leaves the stage nothing to learn.
            slow_down(self)

    def _share_readout(self, site: Site) -> None:
        assert site.readout is not None
        self.shares_readout = True
        self.register_buffer("readout", site.readout.clone())
        self.final_norm = copy.deepcopy(site.final_norm) or nn.LayerNorm(site.readout.shape[1])
        if site.final_norm is not None and self.direct.in_features == self.direct.out_features:
            # It starts as the model would with its later blocks left out, which suits a pretrained one.
            nn.init.eye_(self.direct.weight)
            for each in (self.direct.bias, *(self.deep[-1].parameters() if self.deep else ())):
                nn.init.zeros_(each)

    def features(self, activation: Tensor, context: Context) -> Tensor:
        """All of the head but a shared readout."""
        features = self._summary(activation, context)
        if self.norm is not None and not self.skips_norm:
            if is_own_leaf(activation) and type(self.norm) is nn.LayerNorm and self._norm_comes_first:
                features = input_norm(features.to(activation.dtype), self.norm.eps)
            else:
                features = self.norm(features)
        rows = self.direct(features) if self.deep is None else self.direct(features) + self.deep(features)
        rows = self.final_norm(rows) if self.shares_readout else rows
        if self.target is None or context.loss is None or self.target.layout == "pooled":
            return rows
        sizes = sizes_for(self.target, self.example_sizes, self._sizes(activation), context)
        if self.target.layout == "attended":
            return rows.view(len(activation), *sizes, -1)
        if self.subpixels:
            return _resized(_spread(rows, self.subpixels), sizes)
        return _resized(rows.view(len(activation), *self._sizes(activation), -1), sizes)

    @property
    def _norm_comes_first(self) -> bool:
        """Whether neither the norm nor anything before it has weights."""
        return getattr(self.norm, "weight", None) is None and not hasattr(self, "lookup")

    def read_out(self, features: Tensor) -> Tensor:
        """The output's rows as a new leaf. With `read_back`, that spares autograd a copy of the readout."""
        rows = features.detach()
        if self.shares_readout:
            rows = F.linear(rows.to(self.readout.dtype), self.readout).to(features.dtype)
        return rows.requires_grad_()

    def read_back(self, error: Tensor) -> Tensor:
        if not self.shares_readout:
            return error
        return F.linear(error.to(self.readout.dtype), self.readout.T).to(error.dtype)

    def _sizes(self, activation: Tensor) -> tuple[int, ...]:
        return tuple(activation.shape[2:] if self.is_map else activation.shape[1:-1])

    def _summary(self, activation: Tensor, context: Context) -> Tensor:
        """One row of features for each row of the output, or the map itself for convolutions."""
        if self.subpixels:
            return activation
        if self.pool is not None:
            pooled = self.pool(activation) if activation.is_cpu else repeatable_pool(activation, self.cells)
            return rearrange(pooled, "batch ... -> batch (...)")
        tokens = activation.movedim(1, -1) if self.target is not None and self.is_map else activation
        tokens = tokens if tokens.ndim > 1 else tokens.unsqueeze(1)
        if self.per_token:
            return tokens.flatten(0, -2)
        if self.target is not None and self.target.layout == "attended":
            sizes = sizes_for(self.target, self.example_sizes, self._sizes(activation), context)
            source = tokens.reshape(len(tokens), -1, tokens.shape[-1])
            return self.lookup(source, math.prod(sizes), context.mask).flatten(0, 1)
        if tokens.ndim == 2:
            return tokens
        if context.mask is None:
            return reduce(tokens, "batch ... features -> batch features", "mean")
        mask = context.mask.unsqueeze(-1)
        return tokens.where(mask, 0).sum(1) / mask.sum(1).clamp_min(1)


def sizes_for(
    output: Output, example: Sequence[int], now: Sequence[int], context: Context
) -> tuple[int, ...]:
    """The output's positions in this batch, given the activation's in the example and `now`."""
    own = output.positions(output.shape)
    if output.layout == "aligned" and len(own) != len(example):  # the model only reshapes them
        return tuple(now)
    if context.loss is not None and (known := context.loss.sizes_of(output)) is not None:
        return known
    if output.layout == "attended":
        return own
    return tuple(round(size * new / old) for size, old, new in zip(own, example, now, strict=True))


def fixed_rows(site: Site, output: Output, activation: Tensor, context: Context) -> Tensor:
    """In place of a head's rows: numbers that look random, and are the same in every batch."""
    sizes: tuple[int, ...] = ()
    if output.layout != "pooled":
        now = activation.shape[2:] if site.is_map else activation.shape[1:-1]
        sizes = sizes_for(output, site.positions, now, context)
    shape = (len(activation), *sizes, output.width)
    numbers = torch.arange(math.prod(shape), device=activation.device).remainder_(9973).square_()
    return (
        numbers.to(torch.promote_types(activation.dtype, torch.float32)).sin_().view(shape).requires_grad_()
    )


def _subpixels(site: Site, output: Output) -> list[int]:
    """Empty unless the output is a finer map than the activation."""
    sizes = output.positions(output.shape)
    if not (site.is_map and output.layout == "aligned" and len(sizes) == len(site.positions)):
        return []
    counts = [
        min(max(size // own, 1), _MOST_SUBPIXELS) for size, own in zip(sizes, site.positions, strict=True)
    ]
    return counts if max(counts) > 1 else []


def _spread(maps: Tensor, subpixels: Sequence[int]) -> Tensor:
    """A pixel shuffle for any number of axes, with the features last."""
    axes = range(len(subpixels))
    inner, outer = (" ".join(f"{name}{axis}" for axis in axes) for name in ("sub", "place"))
    joined = " ".join(f"(place{axis} sub{axis})" for axis in axes)
    sizes = {f"sub{axis}": subpixels[axis] for axis in axes}
    return rearrange(maps, f"batch (features {inner}) {outer} -> batch {joined} features", **sizes)


def _resized(rows: Tensor, sizes: Sequence[int]) -> Tensor:
    """Linear interpolation along each axis, as matrix products, which are repeatable on CUDA too."""
    for axis, size in enumerate(sizes, 1):
        if (old := rows.shape[axis]) != size:
            places = (torch.arange(size, device=rows.device, dtype=torch.float32) + 0.5) * (old / size) - 0.5
            distances = places.clamp(0, old - 1) - torch.arange(old, device=rows.device).unsqueeze(1)
            rows = (rows.movedim(axis, -1) @ (1 - distances.abs()).relu().to(rows.dtype)).movedim(-1, axis)
    return rows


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

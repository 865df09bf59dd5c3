"""Artificial data on which a linear model's best loss can be computed."""

import torch
import torch.nn.functional as F

from sg.data.base import Data, private_generator
from sg.data.checks import require_boolean, require_integer, require_memory
from sg.data.in_memory import Samples, from_tensors
from sg.errors import UsageError


def hyperplane(
    dimensions: int = 2, samples: int = 1000, noise: float = 0.0, one_hot: bool = False, seed: int = 0
) -> Data:
    """Standard normal points, labelled by their side of a random plane through the origin.

    Each split has `samples` points, and each label is flipped with probability `noise`. `one_hot` gives the
    labels as floats, which makes the default loss the squared error.
    """
    require_integer("data.dimensions", dimensions, 1)
    require_integer("data.samples", samples, 1)
    require_integer("data.seed", seed, 0)
    if not isinstance(noise, int | float) or not 0 <= noise <= 0.5:
        raise UsageError(f"data.noise must be from 0 to 0.5, not {noise!r}.")
    require_boolean("data.one_hot", one_hot)
    require_memory(f"Drawing {samples:,} points for each split", 3 * 4 * samples * (dimensions + 2))
    generator = private_generator("hyperplane", seed)
    normal = torch.randn(dimensions, generator=generator)

    def draw() -> Samples:
        x = torch.randn(samples, dimensions, generator=generator)
        flipped = torch.rand(samples, generator=generator) < noise
        y = ((x @ normal > 0) ^ flipped).long()
        return x, F.one_hot(y, 2).float() if one_hot else y

    return from_tensors("Hyperplane", draw(), val=draw(), test=draw(), val_size=None, num_outputs=2)

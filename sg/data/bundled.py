"""The digits that come with scikit-learn."""

from importlib.metadata import distribution

import numpy as np
import torch
from einops import rearrange

from sg.data.augmentation import with_transforms
from sg.data.base import Data, private_generator
from sg.data.files import Location
from sg.data.in_memory import from_tensors

TEST_SIZE = 360


def digits(
    root: Location | None = None,
    val_size: int = 150,
    crop: int = 0,
    flip: bool = False,
    normalize: bool = False,
) -> Data:
    """1,797 handwritten digits, 8 x 8. `root` is unused: it lets a sweep set one data.root for all."""
    # Importing scikit-learn takes far longer than reading its file.
    path = distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
    table = torch.from_numpy(np.loadtxt(str(path), delimiter=",", dtype=np.float32))
    table = table[torch.randperm(len(table), generator=private_generator("digits"))]
    x, y = rearrange(table[:, :-1] / 16, "n (h w) -> n 1 h w", h=8), table[:, -1].long()
    train, test = (x[TEST_SIZE:], y[TEST_SIZE:]), (x[:TEST_SIZE], y[:TEST_SIZE])
    data = from_tensors("Digits", train, test=test, val_size=val_size, num_outputs=10)
    return with_transforms(data, crop, flip, normalize)

"""Data sets whose batches depend only on the seed and the step."""

from sg.data.base import Data, Split
from sg.data.bundled import digits
from sg.data.in_memory import TensorSplit
from sg.data.mnist_family import fashion_mnist, mnist

__all__ = ["Data", "Split", "TensorSplit", "digits", "fashion_mnist", "mnist"]

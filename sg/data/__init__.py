"""Data sets whose batches depend only on the seed and the step."""

from sg.data.arrays import npz
from sg.data.artificial import hyperplane
from sg.data.associative_recall import recall
from sg.data.base import Data, Split
from sg.data.bundled import digits
from sg.data.characters import text, tiny_shakespeare
from sg.data.cifar import cifar10
from sg.data.cifar_jpeg import cifar10_jpeg
from sg.data.datasets import from_datasets
from sg.data.digit_streams import mnist_streams
from sg.data.images import image_folder
from sg.data.in_memory import TensorSplit
from sg.data.mnist_family import fashion_mnist, mnist
from sg.data.random_symbols import symbols
from sg.data.text_streams import penn_treebank, text_stream
from sg.data.token_files import tokens

__all__ = [
    "Data",
    "Split",
    "TensorSplit",
    "cifar10",
    "cifar10_jpeg",
    "digits",
    "fashion_mnist",
    "from_datasets",
    "hyperplane",
    "image_folder",
    "mnist",
    "mnist_streams",
    "npz",
    "penn_treebank",
    "recall",
    "symbols",
    "text",
    "text_stream",
    "tiny_shakespeare",
    "tokens",
]

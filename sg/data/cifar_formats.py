"""One batch file of CIFAR-10, in its binary or its pickled form."""

import io
import os
import pickle
from typing import Any

import numpy as np
import torch
from einops import rearrange

from sg.data.in_memory import Samples
from sg.errors import UsageError

IMAGE_BYTES = 3 * 32 * 32
MAX_BATCH_BYTES = 2**26  # a published batch has 30 MiB


class _Inert:
    """Stands in for a NumPy class or function, and only keeps the state that the pickle hands it."""

    def __init__(self, *arguments: object) -> None:
        self.state: Any = None

    def __setstate__(self, state: object) -> None:
        self.state = state


class _PlainDataUnpickler(pickle.Unpickler):
    """Imports nothing, so a pickle can build only plain values and never runs code."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in ("_reconstruct", "ndarray", "dtype"):
            return _Inert
        if (module, name) == ("_codecs", "encode"):  # how protocol 2 spells bytes
            return lambda characters, _: characters.encode("latin-1")
        raise pickle.UnpicklingError(f"it asks for {module}.{name}")


def parse_batch(source: str, contents: bytes) -> Samples:
    """uint8 images [n, 3, 32, 32] and their labels. `source` is the file's name, which gives the form."""
    if len(contents) > MAX_BATCH_BYTES:
        raise UsageError(f"{source} is larger than the limit of {MAX_BATCH_BYTES // 2**20} MiB for a batch.")
    try:
        pixels, labels = _parse_binary(contents) if source.endswith(".bin") else _parse_pickle(contents)
        if labels.shape != (len(pixels),) or not np.isin(labels, range(10)).all():
            raise ValueError("it needs one label from 0 to 9 for each image")
        images = rearrange(pixels, "n (c h w) -> n c h w", c=3, h=32, w=32)
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise UsageError(f"{source} is truncated or not a CIFAR-10 batch: {error}") from error
    return torch.tensor(images), torch.tensor(labels, dtype=torch.int64)


def _parse_binary(contents: bytes) -> tuple[np.ndarray, np.ndarray]:
    if not contents or len(contents) % (1 + IMAGE_BYTES):
        raise ValueError(f"{len(contents):,} bytes are not whole records of {1 + IMAGE_BYTES:,}")
    records = np.frombuffer(contents, np.uint8).reshape(-1, 1 + IMAGE_BYTES)
    return records[:, 1:], records[:, 0]


def _parse_pickle(contents: bytes) -> tuple[np.ndarray, np.ndarray]:
    loaded = _PlainDataUnpickler(io.BytesIO(contents), encoding="bytes").load()
    batch = {os.fsdecode(key): value for key, value in loaded.items()}
    _, shape, _, is_fortran, buffer = batch["data"].state
    pixels = np.frombuffer(buffer, np.uint8).reshape(shape, order="F" if is_fortran else "C")
    return pixels, np.array([int(label) for label in batch["labels"]])

"""The user's own torch Datasets."""

import time
from collections.abc import Callable, Iterable, Mapping, Sized
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from sg.data.base import Data, Task, fingerprint, hold_out
from sg.data.checks import MAX_CLASSES, require_integer, require_timeout
from sg.data.loading import Loading, seeded_libraries
from sg.data.streaming import IterableSplit, MapSplit
from sg.errors import UsageError
from sg.trees import tensors_in

MAX_WORKERS = 256
COUNTING_SECONDS = 10


def from_datasets(
    train: Any,
    val: Any = None,
    test: Any = None,
    *,
    num_outputs: int | None = None,
    val_size: int | None = None,
    name: str | None = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    num_workers: int = 0,
    timeout: float = 300,
) -> Data:
    """Stream map-style or iterable Datasets of pairs (x, y).

    Floats in y mean regression, one whole number classification, and a sequence of them language modelling.
    The last two need `num_outputs`, unless `train` has a list `classes`.
    """
    require_integer("data.num_workers", num_workers, 0, MAX_WORKERS)
    require_timeout(timeout)
    if num_outputs is None and hasattr(train, "classes"):
        num_outputs = len(train.classes)
    if num_outputs is not None:
        require_integer("data.num_outputs", num_outputs, 1, MAX_CLASSES)
    loading = Loading(num_workers, timeout, collate_fn, num_outputs)
    given = {"train": train} | {part: it for part, it in (("val", val), ("test", test)) if it is not None}
    splits = {part: _split(part, dataset, loading) for part, dataset in given.items()}
    if val is None and isinstance(splits["train"], MapSplit):
        kept, held = hold_out(len(train), val_size)
        splits["train"] = MapSplit(train, kept, loading)
        if len(held):
            splits["val"] = MapSplit(train, held, loading)
    elif val is None and val_size:
        raise UsageError("data.val_size cannot be carved from an iterable Dataset. Give data.val instead.")

    probes = {part: split.probe() for part, split in splits.items()}
    x, y = probes["train"]
    if not (inputs := tensors_in(x)):
        raise UsageError("The x of a sample must be a tensor or an array, or a tuple or dict of them.")
    task = _task(y)
    if task == "regression":
        num_outputs = num_outputs or y.shape[1]
    elif num_outputs is None:
        raise UsageError("Set data.num_outputs to the number of classes, or to the size of the vocabulary.")
    return Data(
        name=name or type(train).__name__,
        task=task,
        input_shape=tuple(inputs[0].shape[1:]),
        num_outputs=num_outputs,
        train=splits["train"],
        val=splits.get("val"),
        test=splits.get("test"),
        fingerprint=fingerprint({part: len(split) for part, split in splits.items()}, *tensors_in(probes)),
    )


def _split(part: str, dataset: Any, loading: Loading) -> MapSplit | IterableSplit:
    split: MapSplit | IterableSplit
    if isinstance(dataset, IterableDataset):
        split = IterableSplit(
            dataset, len(dataset) if isinstance(dataset, Sized) else _count(dataset), loading
        )
    elif (
        hasattr(dataset, "__getitem__")
        and isinstance(dataset, Sized)
        and not isinstance(dataset, str | Mapping)
    ):
        split = MapSplit(dataset, torch.arange(len(dataset)), loading)
    else:
        raise UsageError(
            f"data.{part} must be an IterableDataset, or a Dataset with __len__ and __getitem__, "
            f"not a {type(dataset).__name__}. In a config, name its class with _target_."
        )
    if not len(split):
        raise UsageError(f"data.{part} has no samples.")
    return split


def _count(dataset: Iterable[Any]) -> int:
    size, deadline = 0, time.monotonic() + COUNTING_SECONDS
    with seeded_libraries("count"):
        for _ in dataset:
            size += 1
            if time.monotonic() > deadline:
                raise UsageError(
                    f"Counting the samples of {type(dataset).__name__} passed the limit of "
                    f"{COUNTING_SECONDS} s. Give it an end, and a __len__."
                )
    return size


def _task(y: Tensor) -> Task:
    if y.is_floating_point():
        return "regression"
    if y.ndim > 2:
        raise UsageError(
            f"A whole-number y must be one label or a sequence, not of shape {tuple(y.shape[1:])}."
        )
    return "classification" if y.ndim == 1 else "language"

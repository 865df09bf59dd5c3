"""The user's own torch Datasets."""

import inspect
import logging
import pkgutil
import time
from collections.abc import Callable, Iterable, Mapping, Sized
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from sg.data.base import Data, Task, fingerprint, hold_out
from sg.data.checks import MAX_CLASSES, require_integer, require_timeout
from sg.data.loading import Loading
from sg.data.streaming import IterableSplit, MapSplit
from sg.errors import UsageError
from sg.randomness import seeded_libraries
from sg.trees import tensors_in

log = logging.getLogger(__name__)

MAX_WORKERS = 256
COUNTING_SECONDS = 10


def from_datasets(
    train: Any,
    val: Any = None,
    test: Any = None,
    *,
    num_outputs: int | None = None,
    val_size: int | None = None,
    val_from: Any = None,
    name: str | None = None,
    collate_fn: Callable[[list[Any]], Any] | str | None = None,
    num_workers: int = 0,
    timeout: float = 300,
) -> Data:
    """Stream map-style or iterable Datasets of pairs (x, y).

    Floats in y mean regression, one whole number classification, and a sequence of them language modelling.
    The last two need `num_outputs`, unless `train` has a list `classes`.

    Without `val`, samples are held out. If `train` augments them, `val_from` is the same Dataset without
    augmentation, or "train" to validate on random samples all the same.
    """
    require_integer("data.num_workers", num_workers, 0, MAX_WORKERS)
    require_timeout(timeout)
    if num_outputs is None and hasattr(train, "classes"):
        num_outputs = len(train.classes)
    if num_outputs is not None:
        require_integer("data.num_outputs", num_outputs, 1, MAX_CLASSES)
    loading = Loading(num_workers, timeout, _collate_function(collate_fn), num_outputs)
    given = {"train": train} | {part: it for part, it in (("val", val), ("test", test)) if it is not None}
    splits = {part: _split(part, dataset, loading) for part, dataset in given.items()}
    if val is None and isinstance(splits["train"], MapSplit):
        splits |= _held_out(train, val_from, val_size, loading)
    elif val is None and val_size:
        raise UsageError("data.val_size cannot be carved from an iterable Dataset. Give data.val instead.")
    elif val_from not in (None, "train"):
        raise UsageError("data.val_from needs a map-style data.train, and no data.val. Leave it out.")

    probes = {part: split.probe() for part, split in splits.items()}
    x, y = probes["train"]
    if not (inputs := tensors_in(x)):
        raise UsageError("The x of a sample must be a tensor or an array, or a tuple or dict of them.")
    task = _task(y)
    if task == "regression":
        num_outputs = num_outputs or y.shape[1]
    elif num_outputs is None:
        raise UsageError("Set data.num_outputs to the number of classes, or to the size of the vocabulary.")
    # Runs of 0.1.0 recorded only `probed`, and a resume compares the record with the fingerprint's end.
    probed = fingerprint({part: len(split) for part, split in splits.items()}, *tensors_in(probes))
    surveyed = fingerprint(probed, [_hashes(split.survey()) for split in splits.values()])
    return Data(
        name=name or type(train).__name__,
        task=task,
        input_shape=tuple(inputs[0].shape[1:]),
        num_outputs=num_outputs,
        train=splits["train"],
        val=splits.get("val"),
        test=splits.get("test"),
        fingerprint=f"{surveyed}-{probed}",
    )


def _collate_function(given: Any) -> Callable[[list[Any]], Any] | None:
    try:
        found: Any = pkgutil.resolve_name(given) if isinstance(given, str) else given
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"data.collate_fn: cannot import '{given}': {error}") from error
    if found is not None and not callable(found):
        raise UsageError(f"data.collate_fn must be a function or its dotted path, not {given!r}.")
    is_class = isinstance(given, str) and inspect.isclass(found)
    return found() if is_class else found


def _held_out(train: Any, val_from: Any, val_size: int | None, loading: Loading) -> dict[str, MapSplit]:
    """The training and validation splits, or nothing if all samples are for training."""
    kept, held = hold_out(len(train), val_size)
    if not len(held):
        return {}
    val = MapSplit(train, held, loading)
    if val_from is None and _hashes(val.survey(0)) != _hashes(val.survey(1)):
        problem = (
            "data.train gives other values each time that a sample is read, as augmentation does, so no "
            "validation samples are held out. Give data.val, or data.val_from: the same Dataset without "
            "augmentation. If the randomness belongs to the task, set data.val_from=train."
        )
        if val_size:
            raise UsageError(problem)
        log.warning(problem)
        return {}
    if val_from not in (None, "train"):
        val = _unaugmented(val, val_from, len(train))
    return {"train": MapSplit(train, kept, loading), "val": val}


def _unaugmented(held: MapSplit, dataset: Any, size: int) -> MapSplit:
    def labels(split: MapSplit, draw: int = 0) -> list[str]:
        return _hashes(y for _, y in split.survey(draw))

    whole = _split("val_from", dataset, held.loading)
    val = MapSplit(dataset, held.indices, held.loading)
    is_aligned = isinstance(whole, MapSplit) and len(whole) == size
    # Labels that are random themselves, as with mixup, cannot be compared.
    if not is_aligned or labels(val) != labels(held) == labels(held, 1):
        raise UsageError(
            "data.val_from must hold the samples of data.train in the same order, but its length or its "
            "labels differ. Give other samples as data.val."
        )
    return val


def _hashes(batches: Iterable[Any]) -> list[str]:
    return [fingerprint(*tensors_in(batch)) for batch in batches]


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

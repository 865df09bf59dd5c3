"""What the training loop sees of a data set, and the rules that all data sets share."""

import hashlib
import random
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, pairwise
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from sg.data.checks import require_integer
from sg.errors import UsageError, unknown
from sg.randomness import derive_seed

Task = Literal["classification", "regression", "language"]
Unit = Literal["character", "token", "word"]
Batch = tuple[Any, Tensor]
Device = torch.device | str
CPU = torch.device("cpu")
SAMPLED_PLACES = 256  # they all miss a changed tenth with a chance of 2e-12


class Split(ABC):
    """The samples for training, for validation or for the test."""

    @abstractmethod
    def __len__(self) -> int: ...

    def training_batches(
        self, batch_size: int, *, seed: int, start: int = 0, device: Device = "cpu"
    ) -> Iterator[Batch]:
        """Full batches `start`, `start + 1`, ... without end. Batch t depends on `seed` and t alone."""
        require_integer("The batch size", batch_size, 1)
        require_integer("The first step", start, 0)
        if batch_size > len(self):
            raise UsageError(
                f"A batch of {batch_size} is larger than the training data: the limit is {len(self)} samples."
            )
        return self._training_batches(batch_size, seed, start, torch.device(device))

    def evaluation_batches(self, batch_size: int, *, device: Device = "cpu") -> Iterator[Batch]:
        """Every sample once, in order. The last batch may be short."""
        require_integer("The batch size", batch_size, 1)
        return self._evaluation_batches(batch_size, torch.device(device))

    @abstractmethod
    def _training_batches(
        self, batch_size: int, seed: int, start: int, device: torch.device
    ) -> Iterator[Batch]: ...

    @abstractmethod
    def _evaluation_batches(self, batch_size: int, device: torch.device) -> Iterator[Batch]: ...


@dataclass
class Data:
    """A data set, with what a model has to know to fit it."""

    name: str
    task: Task
    input_shape: tuple[int, ...]  # of one sample
    num_outputs: int  # classes, vocabulary size or regression width
    train: Split
    val: Split | None
    test: Split | None
    fingerprint: str  # changes with the contents, so that a resume on other data can be refused
    unit: Unit = "token"  # what one label of language data is, and so what its scores are per
    tokenizer: Any = None  # the Hugging Face tokeniser whose ids the samples are

    def __post_init__(self) -> None:
        if self.task not in get_args(Task):
            raise unknown("task", str(self.task), get_args(Task))
        if self.unit not in get_args(Unit):
            raise unknown("unit", str(self.unit), get_args(Unit))


def private_generator(*key: object) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed(*key))


def sent_to(device: torch.device, tensor: Tensor) -> Tensor:
    """A CPU tensor on `device`, without waiting for a GPU's queue."""
    on_gpu = device.type == "cuda"
    return (tensor.pin_memory() if on_gpu else tensor).to(device, non_blocking=on_gpu)


def shuffled_indices(
    size: int, batch_size: int, seed: int, start: int, device: torch.device = CPU
) -> Iterator[tuple[int, Tensor]]:
    """The epoch and the sample indices of each batch from `start` on. An epoch drops its short remainder."""
    batches_per_epoch = size // batch_size
    first_epoch, skipped = divmod(start, batches_per_epoch)
    for epoch in count(first_epoch):
        order = torch.randperm(size, generator=private_generator("batch order", seed, epoch))
        order = sent_to(device, order)
        for batch in range(skipped, batches_per_epoch):
            yield epoch, order[batch * batch_size : (batch + 1) * batch_size]
        skipped = 0


def hold_out(size: int, val_size: int | None) -> tuple[Tensor, Tensor]:
    """Indices to keep and to hold out, the same in every run. None holds out a tenth, at most 5,000."""
    if val_size is None:
        val_size = min(size // 10, 5000)
    require_integer(f"With {size} training samples, data.val_size", val_size, 0, size - 1)
    order = torch.randperm(size, generator=private_generator("held out"))
    return order[val_size:].sort().values, order[:val_size].sort().values


def sample_places(size: int) -> list[int]:
    """A place in each of 256 equal parts of range(size), always the same. A fixed stride misses patterns."""
    parts = min(size, SAMPLED_PLACES)
    generator = random.Random(0)  # Python keeps the sequence of random() from version to version
    edges = [part * size // parts for part in range(parts + 1)]
    return [low + int(generator.random() * (high - low)) for low, high in pairwise(edges)]


def fingerprint(*parts: object) -> str:
    """A short hash of arrays and plain values."""
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, Tensor):
            digest.update(repr((tuple(part.shape), part.dtype)).encode())
            digest.update(part.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        else:
            digest.update(repr(part).encode())
    return digest.hexdigest()[:16]

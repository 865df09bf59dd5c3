"""Splits that read a torch Dataset batch by batch."""

import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from sg.data.base import Batch, Split, sample_places, shuffled_indices
from sg.data.loading import Loading
from sg.errors import UsageError
from sg.randomness import derive_seed, seeded_libraries

SHUFFLE_BUFFER = 1024
PROBED_SAMPLES = 8
SURVEYED_PREFIX = 2**16  # an iterable cannot skip, so a longer one would delay every start


class MapSplit(Split):
    """The samples of a map-style Dataset that `indices` lists."""

    def __init__(self, dataset: Any, indices: Tensor, loading: Loading) -> None:
        self.indices, self.loading = indices, loading
        self._batches = _IndexedBatches(dataset, loading)

    def __len__(self) -> int:
        return len(self.indices)

    def probe(self) -> Batch:
        """A few samples, the same in every run."""
        spread = self.indices[:: -(-len(self) // PROBED_SAMPLES)]
        return self._batches[("probe",), spread.tolist()]

    def survey(self, draw: int = 0) -> Iterator[Batch]:
        """Small batches from all over the split. Another `draw` gives them other random numbers."""
        for step, indices in enumerate(self.indices[sample_places(len(self))].split(PROBED_SAMPLES)):
            yield self._batches[("survey", draw, step), indices.tolist()]

    def _training_batches(
        self, batch_size: int, seed: int, start: int, device: torch.device
    ) -> Iterator[Batch]:
        order = enumerate(shuffled_indices(len(self), batch_size, seed, start), start)
        keys = ((("augment", seed, step), self.indices[chosen].tolist()) for step, (_, chosen) in order)
        return self.loading.stream(self._batches, keys, device)

    def _evaluation_batches(self, batch_size: int, device: torch.device) -> Iterator[Batch]:
        order = enumerate(self.indices.split(batch_size))
        keys = ((("evaluate", step), indices.tolist()) for step, indices in order)
        return self.loading.stream(self._batches, keys, device)


@dataclass
class _IndexedBatches(Dataset[Batch]):
    dataset: Dataset[Any]
    loading: Loading

    def __getitem__(self, key: tuple[tuple[object, ...], list[int]]) -> Batch:
        seed_key, indices = key
        try:
            with seeded_libraries(*seed_key):
                return self.loading.collate([self.dataset[index] for index in indices])
        except StopIteration as error:  # a DataLoader would take it for the end of the data
            raise RuntimeError("The Dataset raised StopIteration for one of its samples.") from error


class IterableSplit(Split):
    """An iterable Dataset of `size` samples. Starting within an epoch reads it again from its beginning."""

    def __init__(self, dataset: Iterable[Any], size: int, loading: Loading) -> None:
        self.dataset, self.size, self.loading = dataset, size, loading

    def __len__(self) -> int:
        return self.size

    def probe(self) -> Batch:
        """A few samples, the same in every run."""
        return next(iter(_OrderedBatches(self, PROBED_SAMPLES)))

    def survey(self) -> list[Batch]:
        """Small batches from all over the split or, if it is long, from all over its beginning."""
        length = min(len(self), SURVEYED_PREFIX)
        places = set(sample_places(length))
        with seeded_libraries("survey"):
            samples = (
                sample for place, sample in enumerate(islice(self.samples(), length)) if place in places
            )
            return [self.loading.collate([first, *islice(samples, PROBED_SAMPLES - 1)]) for first in samples]

    def samples(self) -> Iterator[Any]:
        """One pass, which fails unless it has the length that the epochs are counted by."""
        seen = 0
        for seen, sample in enumerate(self.dataset, start=1):
            if seen > self.size:
                break
            yield sample
        if seen != self.size:
            raise UsageError(
                f"{type(self.dataset).__name__} gave {'more' if seen > self.size else seen} samples, not "
                f"{self.size}. Each pass over an iterable Dataset must start again and give len() samples."
            )

    def _training_batches(
        self, batch_size: int, seed: int, start: int, device: torch.device
    ) -> Iterator[Batch]:
        return self.loading.stream(_ShuffledBatches(self, batch_size, seed, start), None, device)

    def _evaluation_batches(self, batch_size: int, device: torch.device) -> Iterator[Batch]:
        return self.loading.stream(_OrderedBatches(self, batch_size), None, device)


@dataclass
class _OrderedBatches(IterableDataset[Batch]):
    split: IterableSplit
    batch_size: int

    def __iter__(self) -> Iterator[Batch]:
        samples = self.split.samples()
        for step in count():
            with seeded_libraries("evaluate", step):
                if not (taken := list(islice(samples, self.batch_size))):
                    return
                batch = self.split.loading.collate(taken)
            yield batch


@dataclass
class _ShuffledBatches(IterableDataset[Batch]):
    split: IterableSplit
    batch_size: int
    seed: int
    start: int

    def __iter__(self) -> Iterator[Batch]:
        batches_per_epoch = len(self.split) // self.batch_size
        for epoch in count(self.start // batches_per_epoch):
            samples = _shuffled(self.split.samples(), random.Random(derive_seed("buffer", self.seed, epoch)))
            for step in range(epoch * batches_per_epoch, (epoch + 1) * batches_per_epoch):
                with seeded_libraries("augment", self.seed, step):
                    batch = self.split.loading.collate(list(islice(samples, self.batch_size)))
                if step >= self.start:
                    yield batch


def _shuffled(samples: Iterator[Any], generator: random.Random) -> Iterator[Any]:
    buffer = list(islice(samples, SHUFFLE_BUFFER))
    for sample in samples:
        slot = generator.randrange(len(buffer))
        yield buffer[slot]
        buffer[slot] = sample
    generator.shuffle(buffer)
    yield from buffer

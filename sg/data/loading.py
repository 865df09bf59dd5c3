"""How samples of a torch Dataset become batches on a device, the same with any number of workers."""

import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate

from sg.data.base import Batch
from sg.errors import UsageError
from sg.randomness import GENERATOR_LOCK
from sg.trees import map_tensors

IGNORED_LABEL = -100  # cross_entropy's ignore_index
# With Python's default, each worker imports PyTorch again for each validation, and cannot take a lambda.
_START_METHOD = "fork" if sys.platform == "linux" else None


@dataclass(frozen=True)
class Loading:
    """The settings that the splits of one data set share."""

    num_workers: int = 0
    timeout: float = 300
    collate_fn: Callable[[list[Any]], Any] | None = None
    num_classes: int | None = None

    def collate(self, samples: list[Any]) -> Batch:
        try:
            batch = (self.collate_fn or default_collate)(samples)
        except (TypeError, RuntimeError) as error:
            if self.collate_fn:
                raise
            raise UsageError(
                f"Samples must be tensors, arrays or numbers of equal shapes, or set data.collate_fn: {error}"
            ) from error
        if not (isinstance(batch, list | tuple) and len(batch) == 2 and isinstance(batch[1], Tensor)):
            raise UsageError(
                "Each sample must be a pair (x, y), in which y is a number, an array or a tensor."
            )
        x, y = batch
        return map_tensors(lambda t: t.float() if t.dtype == torch.float64 else t, x), self._targets(y)

    def _targets(self, y: Tensor) -> Tensor:
        if y.is_floating_point():
            return y.float().reshape(len(y), -1)
        y = y.long()
        if self.num_classes:
            wrong = y[(y >= self.num_classes) | ((y < 0) & (y != IGNORED_LABEL))]
            if len(wrong):
                raise UsageError(
                    f"A sample has the label {int(wrong[0])}, but data.num_outputs={self.num_classes} "
                    f"allows 0 to {self.num_classes - 1}."
                )
        return y

    def stream(
        self, batches: Dataset[Batch], keys: Iterable[Any] | None, device: torch.device
    ) -> Iterator[Batch]:
        """`batches[key]` for each key or, without keys, whatever `batches` yields."""
        # Several workers would each repeat an iterable, or shard it in a way that depends on their number.
        workers = min(self.num_workers, 1) if keys is None else self.num_workers
        on_gpu = device.type == "cuda"
        loader = DataLoader(
            batches,
            batch_size=None,
            sampler=keys,
            num_workers=workers,
            pin_memory=on_gpu,
            multiprocessing_context=_START_METHOD if workers else None,
            timeout=self.timeout if workers else 0,
            generator=torch.Generator(),  # or the loader draws from the global one
        )
        # A worker forked while another thread holds the lock could never take it.
        with GENERATOR_LOCK:
            running = iter(loader)
        try:
            for batch in running:
                x, y = map_tensors(lambda tensor: tensor.to(device, non_blocking=on_gpu), batch)
                yield tuple(x) if isinstance(x, list) else x, y  # a DataLoader turns tuples into lists
        except Exception as error:
            # The workers end with the last reference to `running`, and the traceback holds some.
            del running
            traceback.clear_frames(error.__traceback__)
            raise

"""Samples held as two tensors, and indexed on the device that trains on them."""

from collections.abc import Iterator

import torch
from torch import Tensor

from sg.data.base import Batch, Data, Split, fingerprint, hold_out, shuffled_indices
from sg.data.checks import require_memory

Samples = tuple[Tensor, Tensor]


class TensorSplit(Split):
    """Inputs and targets with one row for each sample. uint8 inputs are pixels, served in [0, 1]."""

    def __init__(self, x: Tensor, y: Tensor) -> None:
        if x.dtype == torch.uint8:
            require_memory(f"Holding {len(x):,} images as floats", 4 * x.numel())
            x = x.float().div_(255)
        self.x, self.y = x.contiguous(), y.contiguous()
        self._on_device: dict[torch.device, Samples] = {}

    def __len__(self) -> int:
        return len(self.y)

    def _training_batches(
        self, batch_size: int, seed: int, start: int, device: torch.device
    ) -> Iterator[Batch]:
        for _, indices in shuffled_indices(len(self), batch_size, seed, start, device):
            yield self._select(indices, device)

    def _evaluation_batches(self, batch_size: int, device: torch.device) -> Iterator[Batch]:
        for indices in torch.arange(len(self), device=device).split(batch_size):
            yield self._select(indices, device)

    def _select(self, indices: Tensor, device: torch.device) -> Batch:
        # Always a copy, never a view: a model may change its input in place.
        if device not in self._on_device:
            self._on_device[device] = self.x.to(device), self.y.to(device)
        x, y = self._on_device[device]
        return x.index_select(0, indices), y.index_select(0, indices)


def from_tensors(
    name: str,
    train: Samples,
    *,
    val: Samples | None = None,
    test: Samples | None = None,
    val_size: int | None,
    num_outputs: int,
) -> Data:
    """Regression if the targets are floats, else classification. Without `val`, it is carved from `train`."""
    x, y = train
    if val is None:
        kept, held = hold_out(len(y), val_size)
        if len(held):
            train = x.index_select(0, kept), y.index_select(0, kept)
            val = x.index_select(0, held), y.index_select(0, held)
    return Data(
        name=name,
        task="regression" if y.is_floating_point() else "classification",
        input_shape=tuple(x.shape[1:]),
        num_outputs=num_outputs,
        train=TensorSplit(*train),
        val=TensorSplit(*val) if val else None,
        test=TensorSplit(*test) if test else None,
        fingerprint=fingerprint(*train, *(val or [None]), *(test or [None])),
    )

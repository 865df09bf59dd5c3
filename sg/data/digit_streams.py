"""Streams of digits with counts to report, for two networks that tick at different rates."""

from collections.abc import Iterator
from typing import cast

import torch
from einops import rearrange, reduce
from torch import Tensor

from sg.data.base import Batch, Data, Split, fingerprint, private_generator, shuffled_indices
from sg.data.checks import require_integer
from sg.data.files import Location
from sg.data.in_memory import TensorSplit
from sg.data.mnist_family import mnist

MAX_PERIOD = 16
# Held-out images are dealt into streams several times, in other orders, to make the scores steadier.
_EVALUATION_DEALS = 4


class DigitStreams(Split):
    """`period`² images. The labels: how many are odd in each `period` of them, then how many in all are 3."""

    def __init__(self, digits: TensorSplit, period: int) -> None:
        self.digits, self.period = digits, period

    def __len__(self) -> int:
        return len(self.digits) // self.period**2

    def _training_batches(
        self, batch_size: int, seed: int, start: int, device: torch.device
    ) -> Iterator[Batch]:
        for _, indices in shuffled_indices(len(self.digits), batch_size * self.period**2, seed, start):
            yield self._streams(indices, device)

    def _evaluation_batches(self, batch_size: int, device: torch.device) -> Iterator[Batch]:
        for deal in range(_EVALUATION_DEALS):
            order = torch.randperm(len(self.digits), generator=private_generator("digit streams", deal))
            for indices in order[: len(self) * self.period**2].split(batch_size * self.period**2):
                yield self._streams(indices, device)

    def _streams(self, indices: Tensor, device: torch.device) -> Batch:
        steps = self.period**2
        images = rearrange(self.digits.x.index_select(0, indices), "(b step) ... -> b step (...)", step=steps)
        digits = rearrange(self.digits.y[indices], "(b step) -> b step", step=steps)
        odd = reduce(digits % 2, "b (tick step) -> b tick", "sum", step=self.period)
        return images.to(device), torch.cat([odd, (digits == 3).sum(1, keepdim=True)], dim=1).to(device)


def as_streams(digits: Data, period: int) -> Data:
    require_integer("data.period", period, 1, MAX_PERIOD)
    val, test = (
        DigitStreams(split, period) if isinstance(split, TensorSplit) and len(split) >= period**2 else None
        for split in (digits.val, digits.test)
    )
    return Data(
        name=f"{digits.name} in streams",
        task="classification",
        input_shape=(period**2, torch.Size(digits.input_shape).numel()),
        num_outputs=period**2 + 1,
        train=DigitStreams(cast(TensorSplit, digits.train), period),
        val=val,
        test=test,
        fingerprint=fingerprint(period, digits.fingerprint),
    )


def mnist_streams(root: Location | None = None, period: int = 4, val_size: int = 5000) -> Data:
    return as_streams(mnist(root, val_size), period)

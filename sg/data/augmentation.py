"""Random crops and flips of training images, and normalisation of all, a batch at a time on its device."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

import torch
import torch.nn.functional as F
from einops import rearrange, reduce
from torch import Tensor

from sg.data.base import Batch, Data, Split, fingerprint, private_generator, sent_to
from sg.data.checks import require_boolean, require_integer
from sg.errors import UsageError

STATISTICS_IMAGES = 8192
STATISTICS_BATCH = 64


@dataclass
class ImageSplit(Split):
    """The images of `source`. Only training batches are cropped and flipped."""

    source: Split
    crop: int
    flip: bool
    mean: Tensor | None  # (channels, 1, 1), like `std`
    std: Tensor | None

    def __len__(self) -> int:
        return len(self.source)

    def _training_batches(
        self, batch_size: int, seed: int, start: int, device: torch.device
    ) -> Iterator[Batch]:
        batches = self.source.training_batches(batch_size, seed=seed, start=start, device=device)
        augmented = ((self._augmented(x, seed, step), y) for step, (x, y) in enumerate(batches, start))
        return self._normalized(augmented, device)

    def _evaluation_batches(self, batch_size: int, device: torch.device) -> Iterator[Batch]:
        return self._normalized(self.source.evaluation_batches(batch_size, device=device), device)

    def _augmented(self, x: Tensor, seed: int, step: int) -> Tensor:
        # Drawn on the CPU, because each kind of device has other random numbers.
        generator = private_generator("crop and flip", seed, step)
        count, _, height, width = x.shape
        if self.crop:
            top, left = sent_to(x.device, torch.randint(2 * self.crop + 1, (2, count), generator=generator))
            windows = F.pad(x, [self.crop] * 4).unfold(2, height, 1).unfold(3, width, 1)
            x = windows[torch.arange(count, device=x.device), :, top, left]
        if self.flip:
            mirrored = sent_to(x.device, torch.rand(count, 1, 1, 1, generator=generator) < 0.5)
            x = torch.where(mirrored, x.flip(-1), x)
        return x.contiguous()

    def _normalized(self, batches: Iterator[Batch], device: torch.device) -> Iterator[Batch]:
        if self.mean is None or self.std is None:
            return batches
        mean, std = self.mean.to(device), self.std.to(device)
        return ((x.sub_(mean).div_(std), y) for x, y in batches)


def with_transforms(data: Data, crop: int, flip: bool, normalize: bool) -> Data:
    """`crop` pads each side with that many black pixels, and cuts the image's size out at a random place."""
    require_integer("data.crop", crop, 0)
    require_boolean("data.flip", flip)
    require_boolean("data.normalize", normalize)
    if not (crop or flip or normalize):
        return data
    if len(data.input_shape) != 3:
        raise UsageError(
            "data.crop, data.flip and data.normalize need images of channels x height x width, but a sample "
            f"of {data.name} has the shape {data.input_shape}."
        )
    side = min(data.input_shape[1:])
    require_integer(f"data.crop is the padding, so for images of {side} pixels it", crop, 0, side // 2)
    mean, std = _channel_statistics(data.train) if normalize else (None, None)
    val, test = (split and ImageSplit(split, 0, False, mean, std) for split in (data.val, data.test))
    return replace(
        data,
        train=ImageSplit(data.train, crop, flip, mean, std),
        val=val,
        test=test,
        # A model that was trained on normalised images is of no use on plain ones.
        fingerprint=fingerprint("normalized", data.fingerprint) if normalize else data.fingerprint,
    )


def _channel_statistics(train: Split) -> tuple[Tensor, Tensor]:
    if len(train) <= STATISTICS_IMAGES:
        batches = train.evaluation_batches(STATISTICS_BATCH)
    else:  # shuffled, because the samples may be sorted by class
        shuffled = train.training_batches(STATISTICS_BATCH, seed=0)
        batches = islice(shuffled, STATISTICS_IMAGES // STATISTICS_BATCH)
    of_images = [torch.var_mean(x.double(), dim=(2, 3), correction=0) for x, _ in batches]
    variances, means = (torch.cat(values) for values in zip(*of_images, strict=True))
    std = rearrange(variances.mean(0) + means.var(0, correction=0), "c -> c 1 1").sqrt().float()
    return reduce(means, "n c -> c 1 1", "mean").float(), std.where(std > 0, 1)

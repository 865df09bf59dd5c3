"""A lossy JPEG copy of CIFAR-10, from a local archive."""

import io
import re
import tarfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from einops import rearrange
from PIL import Image
from tqdm import tqdm

from sg.data.arrays import read_npz
from sg.data.augmentation import with_transforms
from sg.data.base import Data
from sg.data.files import Location, cache_folder, file_md5, reading, search_folders, written_atomically
from sg.data.in_memory import from_tensors
from sg.errors import UsageError

ARCHIVE = "cifar10-jpeg.tar.xz"
MEMBER = re.compile(r"(?:^|/)(train|test)/(\d+)_(\d)\.jpg$")
MAX_MEMBER_BYTES = 2**20


def cifar10_jpeg(
    root: Location | None = None,
    val_size: int = 5000,
    crop: int = 0,
    flip: bool = False,
    normalize: bool = False,
) -> Data:
    """Good for comparing methods with each other, but not with published CIFAR-10 results."""
    candidates = [folder / ARCHIVE for folder in search_folders(root, "cifar10-jpeg", "cifar10_jpeg")]
    archive = next(filter(Path.is_file, candidates), None)
    if archive is None:
        raise UsageError(f"{candidates[0]} does not exist, and is never downloaded. Use data=cifar10.")
    arrays = {key: torch.from_numpy(array) for key, array in _decode_once(archive).items()}
    train, test = ((arrays[f"x_{part}"], arrays[f"y_{part}"]) for part in ("train", "test"))
    data = from_tensors("CIFAR-10 (JPEG copy)", train, test=test, val_size=val_size, num_outputs=10)
    return with_transforms(data, crop, flip, normalize)


def _decode_once(archive: Path) -> dict[str, np.ndarray]:
    cache = cache_folder() / "cifar10-jpeg" / f"{file_md5(archive)}.npz"
    with suppress(UsageError):  # absent or damaged
        return read_npz(cache)
    arrays = _decode(archive)
    # Without a writable cache, the next run only takes longer to start.
    with suppress(OSError), written_atomically(cache) as partial:
        np.savez(partial, **arrays)  # type: ignore[arg-type]
    return arrays


def _decode(path: Path) -> dict[str, np.ndarray]:
    records: dict[str, dict[int, tuple[np.ndarray, int]]] = {"train": {}, "test": {}}
    with reading(path, Image.DecompressionBombError), tarfile.open(path, "r:xz") as archive:
        for member in tqdm(archive, desc="Decoding CIFAR-10 once", unit=" images", disable=None):
            if member.size > MAX_MEMBER_BYTES:
                raise UsageError(
                    f"{path} claims {member.size:,} bytes for {member.name}. The limit is 1 MiB."
                )
            if (match := MEMBER.search(member.name)) and (file := archive.extractfile(member)):
                image = Image.open(io.BytesIO(file.read()), formats=["JPEG"])
                if image.size != (32, 32):
                    raise UsageError(f"{member.name} in {path} is not 32 x 32.")
                records[match[1]][int(match[2])] = np.asarray(image.convert("RGB")), int(match[3])
    arrays = {}
    for part, by_index in records.items():
        if not by_index:
            raise UsageError(f"{path} holds no images named like {part}/00000_6.jpg.")
        images, labels = zip(*(by_index[index] for index in sorted(by_index)), strict=True)
        arrays[f"x_{part}"] = np.ascontiguousarray(rearrange(np.stack(images), "n h w c -> n c h w"))
        arrays[f"y_{part}"] = np.array(labels, dtype=np.int64)
    return arrays

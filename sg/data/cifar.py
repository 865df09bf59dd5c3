"""CIFAR-10 from its published releases, packed or unpacked."""

import tarfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import torch

from sg.data.augmentation import with_transforms
from sg.data.base import Data
from sg.data.checks import non_standard_name
from sg.data.cifar_formats import MAX_BATCH_BYTES, parse_batch
from sg.data.download import download
from sg.data.files import Location, download_folder, file_md5, open_bytes, search_folders
from sg.data.in_memory import Samples, from_tensors
from sg.errors import UsageError

BATCHES = (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch")
BINARY_ARCHIVE, BINARY_MD5 = "cifar-10-binary.tar.gz", "c32a1d4ab5d03f1284b67883e8d87530"
PYTHON_ARCHIVE = "cifar-10-python.tar.gz"


def cifar10(
    root: Location | None = None,
    val_size: int = 5000,
    mirror: str = "https://www.cs.toronto.edu/~kriz/",
    timeout: float = 30,
    crop: int = 0,
    flip: bool = False,
    normalize: bool = False,
) -> Data:
    """Colour photographs of ten classes, 32 x 32 (Krizhevsky 2009)."""
    source = next(_sources(root), None) or download(
        mirror,
        download_folder(root, "cifar10") / BINARY_ARCHIVE,
        is_intact=lambda path: file_md5(path) == BINARY_MD5,
        timeout=timeout,
    )
    batches = _read_folder(source) if source.is_dir() else _read_archive(source)
    if missing := [name for name in BATCHES if name not in batches]:
        raise UsageError(f"{source} is incomplete: it lacks {', '.join(missing)}.")
    *train, test = (batches[name] for name in BATCHES)
    images, labels = (torch.cat(parts) for parts in zip(*train, strict=True))
    is_balanced = labels.bincount().tolist() == [5000] * 10 and test[1].bincount().tolist() == [1000] * 10
    name = "CIFAR-10" if is_balanced else non_standard_name("CIFAR-10", source)
    data = from_tensors(name, (images, labels), test=test, val_size=val_size, num_outputs=10)
    return with_transforms(data, crop, flip, normalize)


def _sources(root: Location | None) -> Iterator[Path]:
    for folder in search_folders(root, "cifar10", "cifar-10", "CIFAR10"):
        for unpacked in (folder / "cifar-10-batches-bin", folder / "cifar-10-batches-py", folder):
            if len(_batch_files(unpacked)) == len(BATCHES):
                yield unpacked
        yield from filter(Path.is_file, (folder / BINARY_ARCHIVE, folder / PYTHON_ARCHIVE))


def _batch_files(folder: Path) -> dict[str, Path]:
    paths = (folder / f"{name}{suffix}" for name in BATCHES for suffix in ("", ".bin"))
    return {path.stem: path for path in paths if path.is_file()}


def _read_folder(folder: Path) -> dict[str, Samples]:
    batches = {}
    for name, path in _batch_files(folder).items():
        with open_bytes(path) as file:
            batches[name] = parse_batch(str(path), file.read(MAX_BATCH_BYTES + 1))
    return batches


def _read_archive(path: Path) -> dict[str, Samples]:
    batches = {}
    with open_bytes(path) as file, tarfile.open(fileobj=file, mode="r:") as archive:
        for member in archive:
            if member.size > MAX_BATCH_BYTES:
                raise UsageError(
                    f"{path} claims {member.size:,} bytes for {member.name}. "
                    f"The limit is {MAX_BATCH_BYTES // 2**20} MiB."
                )
            name = PurePosixPath(member.name).name.removesuffix(".bin")
            if name in BATCHES and member.isfile() and (batch := archive.extractfile(member)):
                batches[name] = parse_batch(f"{path}: {member.name}", batch.read())
        file.read(MAX_BATCH_BYTES)  # gzip compares its checksum only at the end
    return batches

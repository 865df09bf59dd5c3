"""MNIST and Fashion-MNIST. Their files have the same names, so only checksums tell them apart."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from einops import rearrange
from torch import Tensor

from sg.data.augmentation import with_transforms
from sg.data.base import Data
from sg.data.checks import non_standard_name
from sg.data.download import download
from sg.data.files import Location, download_folder, file_md5, plain_or_gzipped, search_folders
from sg.data.idx import read_idx
from sg.data.in_memory import Samples, from_tensors
from sg.errors import UsageError

FILE_NAMES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)


@dataclass(frozen=True)
class Release:
    name: str
    folders: tuple[str, ...]  # under the root; downloads go to the first
    system_folders: tuple[Path, ...]
    published_md5s: tuple[str, ...]  # of the .gz files, in the order of FILE_NAMES
    unpacked_md5s: tuple[str, ...]  # many copies are compressed anew


MNIST = Release(
    name="MNIST",
    folders=("mnist", "MNIST/raw", "MNIST"),
    system_folders=(),
    published_md5s=(
        "f68b3c2dcbeaaa9fbdd348bbdeb94873",
        "d53e105ee54ea40749a09fcbcd1e9432",
        "9fb629c4189551a2d022fa330f9573f3",
        "ec29112dd5afa0611ce80d1b7f02629c",
    ),
    unpacked_md5s=(
        "6bbc9ace898e44ae57da46a324031adb",
        "a25bea736e30d166cdddb491f175f624",
        "2646ac647ad5339dbf082846283269ea",
        "27ae3e4e09519cfbb04c329615203637",
    ),
)
FASHION_MNIST = Release(
    name="Fashion-MNIST",
    folders=("fashion-mnist", "fashion_mnist", "FashionMNIST/raw", "FashionMNIST"),
    system_folders=(Path("/usr/share/datasets/fashion-mnist"),),
    published_md5s=(
        "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
        "25c81989df183df01b3e8a0aad5dffbe",
        "bef4ecab320f06d8554ea6380940ec79",
        "bb300cfdad3c16e7a12a480ee83cd310",
    ),
    unpacked_md5s=(
        "f4a8712d7a061bf5bd6d2ca38dc4d50a",
        "9018921c3c673c538a1fc5bad174d6f9",
        "8181f5470baa50b63fa0f6fddb340f0a",
        "15d484375f8d13e6eb1aabb0c3f46965",
    ),
)


def mnist(
    root: Location | None = None,
    val_size: int = 5000,
    mirror: str = "https://ossci-datasets.s3.amazonaws.com/mnist/",
    timeout: float = 30,
    crop: int = 0,
    flip: bool = False,
    normalize: bool = False,
) -> Data:
    """Handwritten digits, 28 x 28 (LeCun and Cortes)."""
    data = _load(MNIST, FASHION_MNIST, root, val_size, mirror, timeout)
    return with_transforms(data, crop, flip, normalize)


def fashion_mnist(
    root: Location | None = None,
    val_size: int = 5000,
    mirror: str = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
    timeout: float = 30,
    crop: int = 0,
    flip: bool = False,
    normalize: bool = False,
) -> Data:
    """Articles of clothing, 28 x 28 (Zalando Research)."""
    data = _load(FASHION_MNIST, MNIST, root, val_size, mirror, timeout)
    return with_transforms(data, crop, flip, normalize)


def _load(
    release: Release, lookalike: Release, root: Location | None, val_size: int, mirror: str, timeout: float
) -> Data:
    mistaken = None
    for folder in [*search_folders(root, *release.folders), *release.system_folders]:
        if all(plain_or_gzipped(folder / name) for name in FILE_NAMES):
            arrays, md5s = _read(folder)
            if set(md5s).isdisjoint(lookalike.unpacked_md5s):
                return _assemble(release, folder, arrays, md5s, val_size)
            mistaken = folder
    if mistaken:
        raise UsageError(
            f"{mistaken} holds files of {lookalike.name}, not {release.name}. Set data.root elsewhere."
        )
    folder = download_folder(root, release.folders[0])
    for index, name in enumerate(FILE_NAMES):
        is_intact = partial(_is_intact, release, index)
        present = plain_or_gzipped(folder / name)
        if present is None:
            download(mirror, folder / f"{name}.gz", is_intact=is_intact, timeout=timeout)
        elif not is_intact(present):
            raise UsageError(
                f"{present} is not {release.name}'s file. Move it away to download the right one."
            )
    return _assemble(release, folder, *_read(folder), val_size)


def _read_file(path: Path) -> tuple[Tensor, str]:
    return read_idx(path, dimensions=3 if "idx3" in path.name else 1)


def _read(folder: Path) -> tuple[tuple[Tensor, ...], tuple[str, ...]]:
    paths = (plain_or_gzipped(folder / name) or folder / name for name in FILE_NAMES)
    arrays, md5s = zip(*map(_read_file, paths), strict=True)
    return arrays, md5s


def _is_intact(release: Release, index: int, path: Path) -> bool:
    try:
        return (
            file_md5(path) == release.published_md5s[index]
            or _read_file(path)[1] == release.unpacked_md5s[index]
        )
    except UsageError:
        return False


def _assemble(
    release: Release, folder: Path, arrays: tuple[Tensor, ...], md5s: tuple[str, ...], val_size: int
) -> Data:
    train, test = _samples(folder, *arrays[:2]), _samples(folder, *arrays[2:])
    name = release.name if md5s == release.unpacked_md5s else non_standard_name(release.name, folder)
    return from_tensors(name, train, test=test, val_size=val_size, num_outputs=10)


def _samples(folder: Path, images: Tensor, labels: Tensor) -> Samples:
    if images.shape != (len(labels), 28, 28) or labels.max() > 9:
        raise UsageError(
            f"The files in {folder} must hold one label from 0 to 9 for each 28 x 28 image, but have images "
            f"of shape {tuple(images.shape)} and {len(labels)} labels up to {int(labels.max())}."
        )
    return rearrange(images, "n h w -> n 1 h w"), labels.long()

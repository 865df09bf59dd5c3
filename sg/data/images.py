"""The user's own images, in one folder for each class."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.data import Dataset
from tqdm import tqdm

from sg.data.augmentation import with_transforms
from sg.data.base import Data, fingerprint
from sg.data.datasets import from_datasets
from sg.data.files import (
    PART_NAMES,
    Location,
    Patterns,
    existing_path,
    require_ignored,
    split_paths,
    visible_entries,
)
from sg.data.in_memory import Samples, from_tensors
from sg.data.pixels import PixelReader
from sg.errors import UsageError, unknown

log = logging.getLogger(__name__)

SUFFIXES = {
    ".avif",
    ".bmp",
    ".gif",
    ".jfif",
    ".jpeg",
    ".jpg",
    ".pgm",
    ".png",
    ".ppm",
    ".tif",
    ".tiff",
    ".webp",
}
# Notes, annotations and what file managers leave: none is an image in another format.
OTHER_SUFFIXES = {".csv", ".db", ".ini", ".json", ".md", ".txt", ".xml", ".xmp", ".yaml"}
MAX_PRELOADED_BYTES = 2**28


@dataclass
class ImageFiles(Dataset[tuple[Tensor, int]]):
    files: list[tuple[Path, int]]
    read: PixelReader

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        path, label = self.files[index]
        return self.read(path) / 255, label

    def preload(self) -> Samples:
        images = [self.read(path) for path, _ in tqdm(self.files, desc="Reading images", disable=None)]
        return torch.stack(images), torch.tensor([label for _, label in self.files])


def image_folder(
    path: Location,
    size: int = 32,
    grayscale: bool = False,
    val_size: int | None = None,
    num_workers: int = 0,
    background: str | None = "white",
    bit_depth: int | None = None,
    ignore: Patterns = None,
    crop: int = 0,
    flip: bool = False,
    normalize: bool = False,
) -> Data:
    """Images in PATH/CLASS/, or in PATH/train/CLASS/ with optional val and test beside train."""
    source = existing_path(path)
    folders = _part_folders(source, ignore)
    classes = _classes(folders["train"])
    labelled = {part: _labelled(folder, classes, ignore) for part, folder in folders.items()}
    files = [file for pairs in labelled.values() for file, _ in pairs]
    read = PixelReader(files, size, grayscale, background, bit_depth)
    parts = {part: ImageFiles(pairs, read) for part, pairs in labelled.items()}
    name = source.resolve().name

    if len(files) * size**2 * (1 if grayscale else 3) <= MAX_PRELOADED_BYTES:
        loaded = {part: images.preload() for part, images in parts.items()}
        data = from_tensors(name, **loaded, val_size=val_size, num_outputs=len(classes))
    else:
        data = from_datasets(
            parts["train"],
            parts.get("val"),
            parts.get("test"),
            name=name,
            num_outputs=len(classes),
            val_size=val_size,
            val_from="train",  # reading a file is not random
            num_workers=num_workers,
        )
        listing = [(file.relative_to(source).as_posix(), file.stat().st_size) for file in files]
        halves = (fingerprint(half, listing) for half in data.fingerprint.split("-"))
        data = replace(data, fingerprint="-".join(halves))
    return with_transforms(data, crop, flip, normalize)


def _part_folders(source: Path, ignore: Patterns) -> dict[str, Path]:
    if not (folders := split_paths(source, _holds_classes)):
        return {"train": source}
    if "train" not in folders:
        raise UsageError(f"{source} has a {' and a '.join(folders)} folder, but no train folder of classes.")
    unused = [each for each in _subfolders(source) if each not in folders.values() and _has_images(each)]
    require_ignored(unused, ignore, "is not a train, val or test folder of class folders. Make it one")
    return folders


def _holds_classes(entry: Path) -> bool:
    """A folder that mostly holds images itself is a class, even if it is called "train"."""
    if not entry.is_dir():
        return False
    own = sum(map(_is_image, visible_entries(entry)))
    return not own or own < sum(_is_image(file) for each in _subfolders(entry) for file in _files_below(each))


def _classes(folder: Path) -> list[str]:
    classes = [each.name for each in _subfolders(folder)]
    if len(classes) < 2:
        raise UsageError(f"{folder} must hold one folder for each class, and at least two.")
    part_names = set().union(*PART_NAMES.values())
    if len(parts := [name for name in classes if name.lower() in part_names]) > 1:
        raise UsageError(
            f"In {folder}, {' and '.join(parts)} have no class folders, and would become the classes. "
            "Sort the images as in train/CLASS/, or rename the folders if they are classes."
        )
    return classes


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and not path.is_dir()


def _subfolders(folder: Path) -> list[Path]:
    return [entry for entry in visible_entries(folder) if entry.is_dir()]


def _files_below(folder: Path) -> Iterator[Path]:
    for entry in visible_entries(folder):
        if entry.is_dir():
            yield from _files_below(entry)
        else:
            yield entry


def _has_images(folder: Path) -> bool:
    return any(map(_is_image, _files_below(folder)))


def _labelled(folder: Path, classes: list[str], ignore: Patterns) -> list[tuple[Path, int]]:
    formats = ", ".join(sorted(SUFFIXES))
    files: list[tuple[Path, int]] = []
    for class_folder in _subfolders(folder):
        if class_folder.name not in classes:
            raise unknown(f"class in {folder}:", class_folder.name, classes)
        label = classes.index(class_folder.name)
        found = list(_files_below(class_folder))
        unread = (file for file in found if not _is_image(file) and file.suffix.lower() not in OTHER_SUFFIXES)
        require_ignored(unread, ignore, f"is in none of the formats {formats}. Convert it")
        if not (images := list(filter(_is_image, found))):
            raise UsageError(f"{class_folder} holds no images ({formats}).")
        files += ((image, label) for image in images)
    if not files:
        raise UsageError(f"{folder} must hold one folder for each class.")
    if strays := list(filter(_is_image, visible_entries(folder))):
        log.warning("Images in no class folder are left out: %d, such as %s.", len(strays), strays[0])
    return files

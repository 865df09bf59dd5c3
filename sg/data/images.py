"""The user's own images, in one folder for each class."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from einops import rearrange
from PIL import Image, ImageOps
from torch import Tensor
from torch.utils.data import Dataset
from tqdm import tqdm

from sg.data.base import Data, fingerprint
from sg.data.checks import require_integer
from sg.data.datasets import from_datasets
from sg.data.files import Location, existing_path, reading, split_paths, visible_entries
from sg.data.in_memory import Samples, from_tensors
from sg.errors import UsageError, unknown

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
MAX_SIZE = 4096
MAX_PRELOADED_BYTES = 2**28


@dataclass
class ImageFiles(Dataset[tuple[Tensor, int]]):
    files: list[tuple[Path, int]]
    size: int
    grayscale: bool

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        path, label = self.files[index]
        return self._pixels(path) / 255, label

    def preload(self) -> Samples:
        images = [self._pixels(path) for path, _ in tqdm(self.files, desc="Reading images", disable=None)]
        return torch.stack(images), torch.tensor([label for _, label in self.files])

    def _pixels(self, path: Path) -> Tensor:
        with reading(path, ValueError, SyntaxError, Image.DecompressionBombError), Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
        # Pillow's own conversion clips everything above 255 to white.
        if image.mode.startswith("I;16"):
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        elif image.mode in ("I", "F"):
            raise UsageError(f"{path} has 32-bit pixels of unknown range. Save it as an 8-bit or 16-bit PNG.")
        image = ImageOps.fit(image.convert("L" if self.grayscale else "RGB"), (self.size, self.size))
        return rearrange(torch.from_numpy(np.atleast_3d(np.array(image))), "h w c -> c h w")


def image_folder(
    path: Location, size: int = 32, grayscale: bool = False, val_size: int | None = None, num_workers: int = 0
) -> Data:
    """Images in PATH/CLASS/, or in PATH/train/CLASS/ with optional val and test beside train."""
    require_integer("data.size", size, 1, MAX_SIZE)
    source = existing_path(path)
    name = source.resolve().name
    # A folder that holds images itself is a class, even if it is called "train".
    folders = split_paths(
        source, lambda entry: entry.is_dir() and not any(map(_is_image, visible_entries(entry)))
    )
    folders = folders or {"train": source}
    if "train" not in folders:
        raise UsageError(f"{source} has a {' and a '.join(folders)} folder, but no train folder.")
    classes = [folder.name for folder in _subfolders(folders["train"])]
    if len(classes) < 2:
        raise UsageError(f"{folders['train']} must hold one folder for each class, and at least two.")
    parts = {
        part: ImageFiles(_labelled(folder, classes), size, grayscale) for part, folder in folders.items()
    }

    if sum(map(len, parts.values())) * size**2 * (1 if grayscale else 3) <= MAX_PRELOADED_BYTES:
        loaded = {part: images.preload() for part, images in parts.items()}
        return from_tensors(name, **loaded, val_size=val_size, num_outputs=len(classes))
    data = from_datasets(
        parts["train"],
        parts.get("val"),
        parts.get("test"),
        name=name,
        num_outputs=len(classes),
        val_size=val_size,
        num_workers=num_workers,
    )
    listing = [
        (file.relative_to(source).as_posix(), file.stat().st_size)
        for images in parts.values()
        for file, _ in images.files
    ]
    return replace(data, fingerprint=fingerprint(data.fingerprint, listing))


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and not path.is_dir()


def _subfolders(folder: Path) -> list[Path]:
    return [entry for entry in visible_entries(folder) if entry.is_dir()]


def _images_below(folder: Path) -> Iterator[Path]:
    for entry in visible_entries(folder):
        if entry.is_dir():
            yield from _images_below(entry)
        elif _is_image(entry):
            yield entry


def _labelled(folder: Path, classes: list[str]) -> list[tuple[Path, int]]:
    files: list[tuple[Path, int]] = []
    for class_folder in _subfolders(folder):
        if class_folder.name not in classes:
            raise unknown(f"class in {folder}:", class_folder.name, classes)
        label = classes.index(class_folder.name)
        if not (images := list(_images_below(class_folder))):
            raise UsageError(f"{class_folder} holds no images ({', '.join(sorted(SUFFIXES))}).")
        files += ((image, label) for image in images)
    if not files:
        raise UsageError(f"{folder} must hold one folder for each class.")
    return files

"""Image files as 8-bit pixels, whatever their transparency and bit depth."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from einops import rearrange
from PIL import Image, ImageColor, ImageFile, ImageOps
from torch import Tensor
from tqdm import tqdm

from sg.data.checks import require_boolean, require_integer
from sg.data.files import reading
from sg.errors import UsageError

MAX_SIZE = 4096


@dataclass
class PixelReader:
    files: list[Path]  # of the whole data set, whose 16-bit images share one scale
    size: int
    grayscale: bool
    background: str | None
    bit_depth: int | None

    def __post_init__(self) -> None:
        require_integer("data.size", self.size, 1, MAX_SIZE)
        require_boolean("data.grayscale", self.grayscale)
        if self.bit_depth is not None:
            require_integer("data.bit_depth", self.bit_depth, 1, 16)
        if self.background is not None:
            try:
                ImageColor.getrgb(str(self.background))
            except ValueError as error:
                raise UsageError(f"data.background must be a colour such as black: {error}") from error

    def __call__(self, path: Path) -> Tensor:
        with _opened(path) as file:
            has_16_bits = _has_16_bits(file)
            image = ImageOps.exif_transpose(file)
        if has_16_bits:
            image = self._to_8_bits(path, image)
        elif image.mode in ("I", "F"):
            raise UsageError(f"{path} has 32-bit pixels of unknown range. Save it as an 8-bit or 16-bit PNG.")
        if self.background is not None and image.has_transparency_data:
            image = self._on_background(path, image.convert("RGBA"))
        image = ImageOps.fit(image.convert("L" if self.grayscale else "RGB"), (self.size, self.size))
        return rearrange(torch.from_numpy(np.atleast_3d(np.array(image))), "h w c -> c h w")

    def _on_background(self, path: Path, image: Image.Image) -> Image.Image:
        shown = Image.alpha_composite(Image.new("RGBA", image.size, self.background), image)
        if _is_blank(shown) and not _is_blank(image.getchannel("A")):
            raise UsageError(
                f"{path} is drawn in {self.background} on a transparent background, so it is blank on "
                f"data.background={self.background}. Choose another colour, such as gray."
            )
        return shown

    def _to_8_bits(self, path: Path, image: Image.Image) -> Image.Image:
        depth = self.bit_depth or self._depth_in_use
        if not image.mode.startswith("I;16"):
            if depth < 16:
                raise UsageError(
                    f"{path} has 16 bits a channel, of which only the upper 8 can be read, and the images do "
                    "not fill that range. Save them with 8 bits, or set data.bit_depth=16 to leave them dim."
                )
            return image
        # Pillow's own conversion clips everything above 255 to white.
        values = np.asarray(image).astype(np.uint32)
        pixels = np.minimum(values << 8 >> depth, 255).astype(np.uint8)
        if self.bit_depth is None and not pixels.any() and np.ptp(values):
            raise UsageError(
                f"{path} reaches only {values.max()}, which is black beside images that use {depth} bits. "
                f"Set data.bit_depth: {depth} accepts that, and less turns the brightest pixels white."
            )
        return Image.fromarray(pixels)

    @cached_property
    def _depth_in_use(self) -> int:
        """Cameras and scanners store 10, 12 or 14 bits in 16, and the file does not say how many."""
        brightest = 1
        for path in tqdm(self.files, desc="Finding the bit depth", disable=None):
            with _opened(path) as file:
                if _has_16_bits(file):
                    is_whole = file.mode.startswith("I;16")
                    peak = int(np.asarray(file if is_whole else file.convert("RGB")).max())
                    brightest = max(brightest, peak if is_whole else peak << 8)
            if brightest.bit_length() == 16:
                break
        return brightest.bit_length()


@contextmanager
def _opened(path: Path) -> Iterator[ImageFile.ImageFile]:
    with reading(path, ValueError, SyntaxError, Image.DecompressionBombError), Image.open(path) as file:
        yield file


def _has_16_bits(file: ImageFile.ImageFile) -> bool:
    # Pillow opens 16-bit colour as 8-bit, and only the decoder's raw mode, such as RGB;16B, tells.
    may_be_deep = file.mode in ("RGB", "RGBA") and file.format in ("PNG", "TIFF")
    return file.mode.startswith("I;16") or (may_be_deep and ";16" in str(file.tile[0][3]))


def _is_blank(image: Image.Image) -> bool:
    return image.getcolors(1) is not None

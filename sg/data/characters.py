"""Character-level language modelling on text files."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from sg.data.base import Batch, Data, Split, fingerprint, shuffled_indices
from sg.data.checks import require_integer
from sg.data.corpus import corpus_files, cut_missing_parts, read_text, require_windows
from sg.data.download import download
from sg.data.files import Location, Patterns, download_folder, existing_path, md5, search_folders
from sg.errors import UsageError
from sg.randomness import derive_seed

SHAKESPEARE_MD5 = "6fb458f1232090904fb40fe944165e91"


class TextSplit(Split):
    """Consecutive windows of `context` characters. The target is the same window, one character later."""

    def __init__(self, tokens: Tensor, context: int, vocabulary: str) -> None:
        self.tokens, self.context, self.vocabulary = tokens, context, vocabulary
        self._on_device: dict[torch.device, Tensor] = {}

    def __len__(self) -> int:
        return (len(self.tokens) - 1) // self.context

    def _training_batches(
        self, batch_size: int, seed: int, start: int, device: torch.device
    ) -> Iterator[Batch]:
        last_start = len(self.tokens) - 1 - self.context
        for epoch, windows in shuffled_indices(len(self), batch_size, seed, start, device):
            # Each epoch cuts the text at other places, so that a character is seen at many positions.
            shift = derive_seed("window shift", seed, epoch) % self.context
            yield self._windows((windows * self.context + shift).clamp_(max=last_start), device)

    def _evaluation_batches(self, batch_size: int, device: torch.device) -> Iterator[Batch]:
        for windows in torch.arange(len(self), device=device).split(batch_size):
            yield self._windows(windows * self.context, device)

    def _windows(self, starts: Tensor, device: torch.device) -> Batch:
        if device not in self._on_device:
            self._on_device[device] = self.tokens.to(device)
        positions = rearrange(starts, "b -> b 1") + torch.arange(self.context + 1, device=device)
        windows = self._on_device[device][positions]
        return windows[:, :-1].long(), windows[:, 1:].long()


def text(
    path: Location,
    context: int = 128,
    val_fraction: float = 0.05,
    test_fraction: float = 0.05,
    ignore: Patterns = None,
) -> Data:
    """A UTF-8 file, or a folder of train, valid and test files. A missing part is cut from the text's end."""
    source = existing_path(path)
    files = corpus_files(source, ignore)
    return from_text_files(source.resolve().stem, files, context, val_fraction, test_fraction)


def tiny_shakespeare(
    root: Location | None = None,
    context: int = 128,
    val_fraction: float = 0.05,
    test_fraction: float = 0.05,
    mirror: str = "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/",
    timeout: float = 30,
) -> Data:
    """1.1 million characters of Shakespeare, as collected by Andrej Karpathy."""
    candidates = (
        folder / "input.txt" for folder in search_folders(root, "tinyshakespeare", "tiny_shakespeare")
    )
    path = next((path for path in candidates if path.is_file() and _is_shakespeare(path)), None)
    if path is None:
        path = download_folder(root, "tinyshakespeare") / "input.txt"
        if path.exists():
            raise UsageError(f"{path} is not tiny Shakespeare. Move it away, or train on it with data=text.")
        download(mirror, path, is_intact=_is_shakespeare, timeout=timeout)
    return from_text_files("Tiny Shakespeare", {"train": path}, context, val_fraction, test_fraction)


def _is_shakespeare(path: Path) -> bool:
    try:
        return md5(read_text(path).encode()) == SHAKESPEARE_MD5
    except UsageError:
        return False


def from_text_files(
    name: str,
    files: dict[str, Path],
    context: int,
    val_fraction: float,
    test_fraction: float,
    prepare: Callable[[str], str] = str,
) -> Data:
    require_integer("data.context", context, 1)
    texts = {part: prepare(read_text(path)) for part, path in files.items()}
    cut_missing_parts(texts, val_fraction, test_fraction)
    require_windows(texts, files, context, "characters")
    vocabulary = "".join(sorted(set().union(*texts.values())))
    token_of = np.zeros(ord(vocabulary[-1]) + 1, dtype=np.int32)
    token_of[_code_points(vocabulary)] = np.arange(len(vocabulary))
    tokens = {part: torch.from_numpy(token_of[_code_points(texts[part])]) for part in texts}
    splits = {part: TextSplit(tokens[part], context, vocabulary) for part in tokens}
    return Data(
        name=name,
        task="language",
        input_shape=(context,),
        num_outputs=len(vocabulary),
        train=splits["train"],
        val=splits.get("val"),
        test=splits.get("test"),
        fingerprint=fingerprint(context, vocabulary, tokens["train"], tokens.get("val"), tokens.get("test")),
        unit="character",
    )


def _code_points(characters: str) -> np.ndarray:
    return np.frombuffer(characters.encode("utf-32-le"), dtype="<u4")

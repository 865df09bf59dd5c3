"""The files of a corpus, and its parts for training, validation and the test."""

import sys
import unicodedata
from collections.abc import Mapping, Sized
from pathlib import Path

import numpy as np

from sg.data.checks import require_memory
from sg.data.files import Patterns, reading, require_ignored, split_paths, visible_entries
from sg.errors import UsageError

BYTES_PER_CHARACTER = 16  # at the peak of loading
NOTES = ("readme", "license", "licence", "merges", "vocab")  # the last two belong to a tokeniser


def corpus_files(source: Path, ignore: Patterns) -> dict[str, Path]:
    """One file for training, or a folder's train, valid and test files."""
    if not source.is_dir():
        return {"train": source}
    files = split_paths(source, Path.is_file)
    if "train" not in files:
        raise UsageError(f"{source} has no training file. Name one like train.txt, or give a file's path.")
    alike = (
        path
        for path in visible_entries(source)
        if path.is_file() and path.suffix.lower() == files["train"].suffix.lower()
    )
    unused = [path for path in alike if path not in files.values() and path.stem.lower() not in NOTES]
    require_ignored(unused, ignore, "is not named as the train, valid or test part. Rename or join it")
    return files


def read_text(path: Path) -> str:
    with reading(path):
        require_memory(f"Reading {path}", BYTES_PER_CHARACTER * path.stat().st_size)
        try:
            return unicodedata.normalize("NFC", path.read_text(encoding="utf-8-sig"))
        except UnicodeDecodeError as error:
            raise UsageError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error


def cut_missing_parts[Part: (str, np.ndarray)](
    parts: dict[str, Part], val_fraction: float, test_fraction: float, longest: int = sys.maxsize
) -> None:
    fractions = {"test": test_fraction, "val": val_fraction}
    if (
        not all(isinstance(f, int | float) and f >= 0 for f in fractions.values())
        or sum(fractions.values()) >= 1
    ):
        raise UsageError(
            "data.val_fraction and data.test_fraction must be at least 0 and add up to less than 1, "
            f"not {val_fraction!r} and {test_fraction!r}."
        )
    length = len(parts["train"])
    for part, fraction in fractions.items():
        if part not in parts and fraction:
            cut = len(parts["train"]) - min(int(fraction * length), longest)
            parts["train"], parts[part] = parts["train"][:cut], parts["train"][cut:]


def require_windows(parts: Mapping[str, Sized], files: dict[str, Path], context: int, units: str) -> None:
    for part, contents in parts.items():
        if len(contents) <= context:
            raise UsageError(
                f"The {part} part of {files.get(part, files['train'])} has {len(contents)} {units}, but "
                f"data.context={context} needs {context + 1}. Lower data.context, or give more text."
            )

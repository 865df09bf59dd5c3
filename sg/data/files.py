"""Where data sets live on disk, and how their files are read and written safely."""

import gzip
import hashlib
import lzma
import os
import re
import tarfile
import uuid
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from io import BufferedIOBase
from pathlib import Path

import platformdirs

from sg.errors import UsageError

Location = str | os.PathLike[str]
Patterns = str | Sequence[str] | None  # of names, with * and ?

PART_NAMES = {
    "train": {"train", "training"},
    "val": {"val", "valid", "validation", "dev"},
    "test": {"test", "testing"},
}
_READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile)


def cache_folder() -> Path:
    return platformdirs.user_cache_path("sg")


def data_root(root: Location | None) -> Path:
    path = Path(root or os.environ.get("SG_DATA_ROOT") or cache_folder()).expanduser()
    if path.is_file():
        raise UsageError(f"data.root must be a folder, but {path} is a file.")
    return path


def search_folders(root: Location | None, folder: str, *other_layouts: str) -> list[Path]:
    """Where a data set's files may be, in order: under the root, in the root itself, in the cache."""
    base = data_root(root)
    return [*(base / name for name in (folder, *other_layouts)), base, cache_folder() / folder]


def download_folder(root: Location | None, folder: str) -> Path:
    """The data set's folder under the root or, if that is read-only, in the cache."""
    wanted = data_root(root).absolute() / folder
    existing = next(path for path in (wanted, *wanted.parents) if path.exists())
    # The mode counts too, because the superuser has access to any folder.
    writable = os.access(existing, os.W_OK) and existing.stat().st_mode & 0o222
    return wanted if writable else cache_folder() / folder


def existing_path(path: Location) -> Path:
    found = Path(path).expanduser()
    if not found.exists():
        raise UsageError(f"data.path: {found.absolute()} does not exist.")
    return found


def visible_entries(folder: Path) -> list[Path]:
    """A folder's entries, without those that operating systems and editors leave behind."""
    with reading(folder):
        entries = (path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))
        return sorted(entries, key=lambda path: path.name)


def split_paths(folder: Path, is_wanted: Callable[[Path], bool]) -> dict[str, Path]:
    """The entries for "train", "val" and "test", by a word of their names (ptb.valid.txt, Test)."""
    found: dict[str, Path] = {}
    for path in filter(is_wanted, visible_entries(folder)):
        words = set(re.findall("[a-z]+", path.name.lower()))
        parts = [part for part, names in PART_NAMES.items() if words & names]
        if len(parts) > 1:
            raise UsageError(f"{path} could be the {' or the '.join(parts)} part. Rename it.")
        if parts and found.setdefault(parts[0], path) != path:
            raise UsageError(
                f"Both {found[parts[0]]} and {path.name} could be the {parts[0]} part. Keep one."
            )
    return found


def is_ignored(name: str, ignore: Patterns) -> bool:
    patterns = [ignore] if isinstance(ignore, str) else ignore or []
    return any(fnmatchcase(name.lower(), str(pattern).lower()) for pattern in patterns)


def require_ignored(unused: Iterable[Path], ignore: Patterns, problem: str) -> None:
    """Nothing that could be data is left out, unless the user says so."""
    if left := [path for path in unused if not is_ignored(path.name, ignore)]:
        more = f" (and {len(left) - 1:,} more)" if len(left) > 1 else ""
        raise UsageError(
            f"{left[0]}{more} {problem}, or leave it out with data.ignore, a list of names or patterns."
        )


def plain_or_gzipped(path: Path) -> Path | None:
    return next((file for file in (path, path.with_name(path.name + ".gz")) if file.is_file()), None)


@contextmanager
def reading(path: Path, *format_errors: type[Exception]) -> Iterator[None]:
    """Turn a failure to read `path` into an error that names it."""
    errors: tuple[type[Exception], ...] = (*_READ_ERRORS, *format_errors)
    try:
        yield
    except UsageError:
        raise
    except errors as error:
        raise UsageError(f"{path} is truncated, damaged or unreadable: {error}") from error


@contextmanager
def open_bytes(path: Path) -> Iterator[BufferedIOBase]:
    """The contents of a file, unpacked if its name ends in .gz."""
    with reading(path), gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
        yield file


@contextmanager
def written_atomically(path: Path) -> Iterator[Path]:
    """A temporary name, which becomes `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{uuid.uuid4().hex}-{path.name}")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def md5(contents: bytes | bytearray) -> str:
    return hashlib.md5(contents, usedforsecurity=False).hexdigest()


def file_md5(path: Path) -> str:
    with reading(path), path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()

"""An engine's state as a folder: a `torch.distributed.checkpoint` for each stage, and an index.

The index is written last, so a folder holds the old state or the new one, whatever happens. A rank that
cannot see rank 0's folder works in a temporary one, and its files travel through rank 0 in chunks.
"""

import io
import os
import re
import shutil
import uuid
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from sg.engine.executors import Executor
from sg.engine.executors.distributed.control_plane import ON_EVERY_RANK
from sg.engine.shards import Shard
from sg.errors import StageError, UsageError

FORMAT = 1
INDEX, _OUTLINE = "index.pt", "outline.pt"
SAVE, LOAD = "save to a folder", "load from a folder"
_CHUNK_BYTES = 2**23
_SHARD_NAME = re.compile(r"stage-\d+-replica-\d+-[0-9a-f]{8}")

Index = dict[str, Any]
"""Under "state", what no stage owns. Under "shards", by replica and stage, a folder and its checksums."""


def save(
    executor: Executor, path: str | Path, state: Any, stages: Sequence[int], shard_of: Callable[[int], Shard]
) -> None:
    """Every rank calls it, with its own `stages`. Rank 0's `path` and `state` count."""

    def begin() -> tuple[str, str] | None:
        if executor.rank:
            return None
        token = uuid.uuid4().hex[:8]
        Path(path).mkdir(parents=True, exist_ok=True)
        Path(path, f".{token}").touch()
        executor.serve(append=partial(_append, Path(path)))
        return str(path), token

    def write(stage: int) -> tuple[str, dict[str, int]]:
        name = f"stage-{stage}-replica-{executor.replica}-{token}"
        if (folder / f".{token}").exists():
            return name, _write_shard(folder / name, shard_of(stage))
        with TemporaryDirectory() as local:
            checksums = _write_shard(Path(local), shard_of(stage))
            for file in checksums:
                for chunk in _chunks(Path(local, file)):
                    executor.call(0, "append", name, file, _as_tensor(chunk))
        return name, checksums

    def finish() -> None:
        if executor.rank:
            return
        shards = {key: each for theirs in written for key, each in theirs.items()}
        _write_file(folder / f".{token}", {"format": FORMAT, "state": state, "shards": shards})
        (folder / f".{token}").replace(folder / INDEX)
        current = {name for name, _ in shards.values()}
        for old in folder.iterdir():
            if _SHARD_NAME.fullmatch(old.name) and old.name not in current:
                shutil.rmtree(old)

    place, token = _results(executor, SAVE, begin)[0]
    folder = Path(place)
    written = _results(
        executor, "finish saving", lambda: {(executor.replica, stage): write(stage) for stage in stages}
    )
    _results(executor, "return from saving", finish)


def shared_index(executor: Executor, path: str | Path) -> tuple[Path, Index]:
    """Every rank calls it, and gets rank 0's folder and its index."""

    def offer() -> tuple[str, Index] | None:
        if executor.rank:
            return None
        executor.serve(read=partial(_read, Path(path)))
        return str(path), read_index(Path(path))

    name, index = _results(executor, LOAD, offer)[0]
    return Path(name), index


def _results(executor: Executor, purpose: str, work: Callable[[], Any]) -> list[Any]:
    """Of `work` on each rank. If one fails all raise, but stay connected, since the engine is still whole."""
    result, failure, problem = None, None, None
    try:
        result = work()
    except Exception as error:
        is_users = isinstance(error, UsageError)
        failure, problem = error, (is_users, str(error) if is_users else f"{type(error).__name__}: {error}")
    outcomes = executor.all_gather(purpose, (result, problem))
    for rank, (_, theirs) in enumerate(outcomes):
        if theirs is not None:
            failure = failure or (UsageError if theirs[0] else StageError)(f"On rank {rank}: {theirs[1]}")
            setattr(failure, ON_EVERY_RANK, True)
            raise failure
    return [each for each, _ in outcomes]


def load_shard(executor: Executor, folder: Path, index: Index, stage: int) -> Shard:
    name, checksums = index["shards"][executor.replica, stage]
    if not executor.rank or (folder / name).exists():
        return _read_shard(folder / name, checksums)
    with TemporaryDirectory() as local:
        for file in checksums:
            with Path(local, file).open("wb") as copy:
                while len(chunk := executor.call(0, "read", name, file, copy.tell())):
                    copy.write(chunk.numpy().data)
        return _read_shard(Path(local), checksums)


def read_index(folder: Path) -> Index:
    if not (folder / INDEX).is_file():
        raise UsageError(f"{folder} has no {INDEX}, so engine.save did not write it, or did not finish.")
    index = torch.load(folder / INDEX, map_location="cpu", weights_only=True)
    if index.get("format") != FORMAT:
        raise UsageError(f"{folder} has format {index.get('format')}; this sg reads format {FORMAT}.")
    return index


def read_weights(path: str | Path) -> dict[str, Any]:
    """The model's `state_dict` from a folder that `Engine.save` wrote. No optimiser's state is read."""
    folder, weights = Path(path), dict[str, Any]()
    for (replica, _), (name, checksums) in read_index(folder)["shards"].items():
        if replica == 0:
            for key, value in _read_shard(folder / name, checksums, only="model")["model"].items():
                weights.setdefault(key, value)
    return weights


def damage(folder: Path) -> str | None:
    """What is wrong with the stages' files, if anything is."""
    shards = read_index(folder)["shards"].values()
    return next(filter(None, (_damaged_file(folder / name, checksums) for name, checksums in shards)), None)


def _write_shard(folder: Path, shard: Shard) -> dict[str, int]:
    """Returns the checksums."""
    from sg.engine import shard_files  # slow to import, and absent from some builds of PyTorch

    _write_file(folder / _OUTLINE, shard_files.write_tensors(folder, shard))
    return {file.name: _checksum(file) for file in sorted(folder.iterdir())}


def _read_shard(folder: Path, checksums: dict[str, int], only: str | None = None) -> Shard:
    from sg.engine import shard_files

    if problem := _damaged_file(folder, checksums):
        raise UsageError(f"The saved state is damaged: {problem}.")
    outline = torch.load(folder / _OUTLINE, map_location="cpu", weights_only=True)
    return shard_files.read_tensors(
        folder, {key: each for key, each in outline.items() if only in (None, key)}
    )


def _write_file(path: Path, content: Any) -> None:
    buffer = io.BytesIO()
    torch.save(content, buffer)
    _write_bytes(path, buffer.getbuffer(), "wb")


def _write_bytes(path: Path, content: memoryview, mode: str) -> None:
    with path.open(mode) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def _append(folder: Path, shard: str, file: str, chunk: Tensor) -> None:
    path = _inside(folder, shard, file)
    path.parent.mkdir(exist_ok=True)
    _write_bytes(path, chunk.numpy().data, "ab")


def _read(folder: Path, shard: str, file: str, start: int) -> Tensor:
    with _inside(folder, shard, file).open("rb") as stream:
        stream.seek(start)
        return _as_tensor(stream.read(_CHUNK_BYTES))


def _inside(folder: Path, shard: str, file: str) -> Path:
    if not _SHARD_NAME.fullmatch(shard) or Path(file).name != file:
        raise UsageError(f"{shard}/{file} is not a file of a saved state.")
    return folder / shard / file


def _as_tensor(content: bytes) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8) if content else torch.empty(0)


def _chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(partial(file.read, _CHUNK_BYTES), b"")


def _checksum(path: Path) -> int:
    checksum = 0
    for chunk in _chunks(path):
        checksum = zlib.crc32(chunk, checksum)
    return checksum


def _damaged_file(folder: Path, checksums: dict[str, int]) -> str | None:
    for name, checksum in checksums.items():
        if not (folder / name).is_file() or _checksum(folder / name) != checksum:
            return f"{folder / name} is missing or has the wrong checksum"
    return None

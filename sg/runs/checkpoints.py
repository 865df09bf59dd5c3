"""A run's checkpoints: the newest two, the best, and the last and the best of each earlier finish.

A checkpoint is the file step-N.pt. In format 1 it holds the engine's state. In format 2 that state is the
folder step-N beside it, which the ranks write first.
"""

import io
import logging
import shutil
import zipfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from sg.engine import Engine, sharded_checkpoint
from sg.errors import UsageError
from sg.runs.folder import RunFolder
from sg.runs.storage import FORMAT, require_format, write_atomically

log = logging.getLogger(__name__)
KEPT = 2
_SHARDED_FORMAT = 2


def engine_state(folder: RunFolder, engine: Engine) -> dict[str, Any]:
    """The engine's entries of a checkpoint. Where no rank has its whole state, that is written now."""
    if not engine.is_sharded and engine.executor.replicas == 1:
        return {"engine": engine.state_dict()}
    engine.save(_shards(folder, engine.step))
    return {"format": _SHARDED_FORMAT, "step": engine.step}


def load_engine(folder: RunFolder, checkpoint: dict[str, Any], engine: Engine) -> None:
    if "engine" in checkpoint:
        engine.load_state_dict(checkpoint["engine"])
    else:
        engine.load(_shards(folder, checkpoint["step"]))


def model_state(folder: RunFolder, checkpoint: dict[str, Any]) -> dict[str, Any]:
    if "engine" in checkpoint:
        return checkpoint["engine"]["model"]
    return sharded_checkpoint.read_weights(_shards(folder, checkpoint["step"]))


def save_checkpoint(folder: RunFolder, step: int, state: dict[str, Any], keep: Collection[int]) -> None:
    # Through memory, because torch.save reports a full disk as an internal error of its zip writer.
    buffer = io.BytesIO()
    torch.save({"format": FORMAT, "step": step, **state}, buffer)
    folder.sync_metrics()
    path = folder.path / "checkpoints" / f"step-{step}.pt"
    path.parent.mkdir(exist_ok=True)
    write_atomically(path, buffer.getbuffer())
    kept = set(keep)
    for steps, summary in folder.finishes().items():
        kept |= {steps, summary.get("best_step", steps)}
    for old_step, old_path in list(folder.checkpoints().items())[KEPT:]:
        if old_step not in kept:
            old_path.unlink()
    for shards in path.parent.glob("step-*"):
        is_own = shards.is_dir() and shards.name.removeprefix("step-").isdecimal()  # not a user's copy
        if is_own and not any(shards.with_suffix(each).exists() for each in (".pt", ".damaged")):
            shutil.rmtree(shards)


def checkpoint_at(folder: RunFolder, step: int) -> dict[str, Any]:
    path = folder.path / "checkpoints" / f"step-{step}.pt"
    if damage := _damage(path) if path.exists() else "no such file":
        raise UsageError(f"{path} is missing or damaged ({damage}). Restore it, or train in another out_dir.")
    return _read(path)


def load_checkpoint(folder: RunFolder) -> dict[str, Any] | None:
    """The newest intact checkpoint. Damaged ones are renamed, so that they push out no good one."""
    for path in folder.checkpoints().values():
        if damage := _damage(path):
            log.warning("%s is damaged (%s). Going back to the state before it.", path, damage)
            path.replace(path.with_suffix(".damaged"))
            continue
        return _read(path)
    return None


@contextmanager
def fitting_weights(folder: RunFolder) -> Iterator[None]:
    """Around a `load_state_dict`, which fails if the model's layers were edited."""
    try:
        yield
    except RuntimeError as error:
        if "loading state_dict" not in str(error):
            raise
        raise UsageError(f"{folder.path} holds a run of other code. Undo the edit. {error}") from error


def _read(path: Path) -> dict[str, Any]:
    checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    if checkpoint.get("format") != _SHARDED_FORMAT or "engine" in checkpoint:
        require_format(checkpoint, path)
    return checkpoint


def _shards(folder: RunFolder, step: int) -> Path:
    return folder.path / "checkpoints" / f"step-{step}"


def _damage(path: Path) -> str | None:
    if damage := _archive_damage(path):
        return damage
    # Mapped, so that the tensors of format 1 are not read twice.
    checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    if checkpoint.get("format") != _SHARDED_FORMAT or "engine" in checkpoint:
        return None
    index = path.with_suffix("") / sharded_checkpoint.INDEX
    if not index.exists():
        return f"{index} is missing"
    return _archive_damage(index) or sharded_checkpoint.damage(index.parent)


def _archive_damage(path: Path) -> str | None:
    """torch.load does not look at the checksums, and would train on from a flipped bit."""
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                bad_entry = archive.testzip()
        except Exception as error:  # what zipfile raises depends on which byte is wrong
            return str(error) or type(error).__name__
    return f"wrong checksum in {bad_entry}" if bad_entry else None

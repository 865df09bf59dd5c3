"""A run's checkpoints: the newest two, the best, and the last and the best of each earlier finish."""

import io
import logging
import zipfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from sg.errors import UsageError
from sg.runs.folder import RunFolder
from sg.runs.storage import FORMAT, require_format, write_atomically

log = logging.getLogger(__name__)
KEPT = 2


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
    require_format(checkpoint, path)
    return checkpoint


def _damage(path: Path) -> str | None:
    """torch.load does not look at the checksums, and would train on from a flipped bit."""
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                bad_entry = archive.testzip()
        except Exception as error:  # what zipfile raises depends on which byte is wrong
            return str(error) or type(error).__name__
    return f"wrong checksum in {bad_entry}" if bad_entry else None

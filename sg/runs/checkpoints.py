"""A run's checkpoints: the newest two, and the last of each earlier finish."""

import io
import logging
import zipfile
from pathlib import Path
from typing import Any

import torch

from sg.runs.folder import RunFolder
from sg.runs.storage import FORMAT, require_format, write_atomically

log = logging.getLogger(__name__)
KEPT = 2


def save_checkpoint(folder: RunFolder, step: int, state: dict[str, Any]) -> None:
    # Through memory, because torch.save reports a full disk as an internal error of its zip writer.
    buffer = io.BytesIO()
    torch.save({"format": FORMAT, "step": step, **state}, buffer)
    folder.sync_metrics()
    path = folder.path / "checkpoints" / f"step-{step}.pt"
    path.parent.mkdir(exist_ok=True)
    write_atomically(path, buffer.getbuffer())
    for old_step, old_path in _newest_first(folder)[KEPT:]:
        if not folder.has_archived_summary(old_step):
            old_path.unlink()


def load_checkpoint(folder: RunFolder) -> dict[str, Any] | None:
    """The newest intact checkpoint. Damaged ones are renamed, so that they push out no good one."""
    for _, path in _newest_first(folder):
        if damage := _damage(path):
            log.warning("%s is damaged (%s). Going back to the state before it.", path, damage)
            path.replace(path.with_suffix(".damaged"))
            continue
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        require_format(checkpoint, path)
        return checkpoint
    return None


def _damage(path: Path) -> str | None:
    """torch.load does not look at the checksums, and would train on from a flipped bit."""
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                bad_entry = archive.testzip()
        except Exception as error:  # what zipfile raises depends on which byte is wrong
            return str(error) or type(error).__name__
    return f"wrong checksum in {bad_entry}" if bad_entry else None


def _newest_first(folder: RunFolder) -> list[tuple[int, Path]]:
    numbered = ((path.stem.removeprefix("step-"), path) for path in folder.path.glob("checkpoints/step-*.pt"))
    return sorted(((int(step), path) for step, path in numbered if step.isdecimal()), reverse=True)

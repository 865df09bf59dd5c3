"""A run's folder, for the run that writes it and for whatever reads it. Needs no torch."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout
from omegaconf import OmegaConf

from sg.errors import UsageError
from sg.runs.migrations import stored_revision, upgraded
from sg.runs.storage import FORMAT, require_format, to_json, write_atomically

Row = dict[str, Any]
PLOT, PRETRAINED, _ORDER = "curves.png", "pretrained", "order.json"
_RECORD, _CONFIG, _METRICS, _SUMMARY = "run.json", "config.yaml", "metrics.jsonl", "summary.json"
_OUTPUTS = (
    _CONFIG,
    _METRICS,
    _SUMMARY,
    PLOT,
    PRETRAINED,
    _ORDER,
    "checkpoints",
    "trace.json",
    "timeline.png",
)


def new_folder(parent: str | Path) -> Path:
    """A folder named for the time, which no other process has been given."""
    stamp = datetime.now().strftime("%Y-%m-%d_%H-%M-%S")
    for attempt in count(1):
        path = Path(parent, stamp if attempt == 1 else f"{stamp}_{attempt}")
        try:
            path.mkdir(parents=True)
        except FileExistsError:
            continue
        break
    return path


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()

    def record(self) -> dict[str, Any] | None:
        """The run's id, its data's fingerprint, and its config with today's keys and every choice made."""
        if (record := read_record(self.path / _RECORD)) is None:
            return None
        revision = stored_revision(record, self.path)
        return record | {"revision": revision, "config": upgraded(record["config"], revision)}

    def summary(self) -> dict[str, Any] | None:
        return read_record(self.path / _SUMMARY)

    def finishes(self) -> dict[int, dict[str, Any]]:
        """The summary of each time that the run finished, by its steps, in order."""
        summaries = [read_record(path) for path in self.path.glob("summary-[0-9]*.json")] + [self.summary()]
        found = {each["steps"]: each for each in summaries if each and each["status"] == "finished"}
        return dict(sorted(found.items()))

    def checkpoints(self) -> dict[int, Path]:
        """By step, newest first."""
        named = ((path.stem.removeprefix("step-"), path) for path in self.path.glob("checkpoints/step-*.pt"))
        return dict(sorted(((int(step), path) for step, path in named if step.isdecimal()), reverse=True))

    def metrics(self) -> list[Row]:
        """A run that went back to an earlier finish has that finish's rows."""
        summary = self.summary()
        if not summary or summary["status"] != "finished":
            return _rows(self.path / _METRICS)
        archived = self.path / f"metrics-{summary['steps']}.jsonl"
        rows = _rows(archived if archived.exists() else self.path / _METRICS)
        return [row for row in rows if row["step"] <= summary["steps"]]

    def order(self) -> list[str]:
        """Which stages took each batch, in a finished run whose stages ran freely."""
        stored = read_record(self.path / _ORDER)
        if stored is None:
            raise UsageError(
                f"{self.path} has no {_ORDER}. A run with schedule.free_running=true writes one."
            )
        return stored["order"]

    def write_order(self, order: list[str]) -> None:
        write_atomically(self.path / _ORDER, to_json({"format": FORMAT, "order": order}))

    @contextmanager
    def claimed(self) -> Iterator[Self]:
        """Be the only writer, of a folder that is a run's or free to become one."""
        with exclusive(self.path):
            others = [name for name in _OUTPUTS if (self.path / name).exists()]
            if others and not (self.path / _RECORD).exists():
                raise UsageError(
                    f"{self.path} is no run's folder, and a run would overwrite its {', '.join(others)}. "
                    "Choose another out_dir."
                )
            yield self

    def write_record(self, record: dict[str, Any]) -> None:
        write_atomically(self.path / _RECORD, to_json({"format": FORMAT, **record}, indent=2))
        write_atomically(self.path / _CONFIG, OmegaConf.to_yaml(record["config"]).encode())

    def write_summary(self, summary: dict[str, Any]) -> None:
        write_atomically(self.path / _SUMMARY, to_json({"format": FORMAT, **summary}, indent=2))

    def archive_summary(self, steps: int) -> None:
        """Keep the result of a finished run that is about to be extended."""
        write_atomically(self.path / f"metrics-{steps}.jsonl", b"".join(map(to_json, self.metrics())))
        (self.path / _SUMMARY).replace(self.path / f"summary-{steps}.json")

    def return_to(self, steps: int) -> None:
        """Make an earlier finish the result again. Later steps stay, for a larger `train.steps`."""
        summary, record = self.summary(), self.record()
        assert record is not None
        if summary and summary["status"] == "finished":
            self.archive_summary(summary["steps"])
        record["config"]["train"]["steps"] = steps
        self.write_record(record)
        self.write_summary(self.finishes()[steps])

    def append_metrics(self, row: Row) -> None:
        with (self.path / _METRICS).open("ab") as file:
            file.write(to_json(row))

    def sync_metrics(self) -> None:
        """A checkpoint must not reach the disk before the rows that precede it."""
        with (self.path / _METRICS).open("ab") as file:
            os.fsync(file.fileno())

    def drop_metrics_from(self, step: int) -> None:
        """Remove the rows that a run resumed at `step` will write again."""
        kept = [to_json(row) for row in self.metrics() if row["step"] < step]
        write_atomically(self.path / _METRICS, b"".join(kept))


@contextmanager
def exclusive(path: Path) -> Iterator[None]:
    """Lock a folder. The system releases the lock when the process ends, however it ends."""
    if path.is_file():
        raise UsageError(f"out_dir must be a folder, and {path} is a file.")
    path.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(path / ".lock").acquire(blocking=False)
    except Timeout:
        raise UsageError(f"Another process is running in {path}. Wait, or change out_dir.") from None
    with lock:
        yield


def read_record(path: Path) -> dict[str, Any] | None:
    if not path.exists():
        return None
    stored = _parse(path.read_bytes(), path)
    require_format(stored, path)
    return stored


def _rows(path: Path) -> list[Row]:
    # What follows the last newline is a row that was still being written.
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    return [_parse(line, path) for line in lines if line.strip()]


def _parse(content: bytes, path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(content))
    except (ValueError, TypeError) as error:
        raise UsageError(f"{path} is damaged ({error}). Repair it, or choose another out_dir.") from error

"""Writes that survive a kill, a power cut or a full disk, and the version of what they hold."""

import json
import math
import os
from pathlib import Path
from typing import Any

from sg.errors import UsageError

# Of run.json, summary.json, the rows of metrics.jsonl and a checkpoint's outer layer.
FORMAT = 1


def write_atomically(path: Path, content: bytes | memoryview) -> None:
    """Afterwards `path` holds the old content or the new, whatever happens. The folder must be locked."""
    partial = path.with_name(".partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(path)) from error


def to_json(values: dict[str, Any], indent: int | None = None) -> bytes:
    """One JSON document and a newline. JSON has no NaN or infinity, so such a metric becomes null."""
    finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in values.items()}
    return json.dumps(finite, indent=indent).encode() + b"\n"


def require_format(stored: dict[str, Any], path: Path) -> None:
    if stored.get("format") != FORMAT:
        raise UsageError(
            f"{path} has format {stored.get('format')}, and this version of sg reads format {FORMAT}. "
            "Use the version that wrote it, or another out_dir."
        )

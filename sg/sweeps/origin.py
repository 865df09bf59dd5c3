"""Where a result came from: the command, the commit, and no path that belongs to one machine."""

import os
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path

_OUTSIDE_PATH = re.compile(r"""(^|[=,:\['"])(?:~|(?:\.\./)*\.\.)?/([^,\]'"=]*)""")


def without_paths(text: str, parts: int = 1) -> str:
    """Keeps only the last parts of a path that leaves the working folder."""

    def shortened(match: re.Match[str]) -> str:
        return f"{match[1]}.../{''.join(re.findall('[^/]+/?', match[2])[-parts:])}"

    return _OUTSIDE_PATH.sub(shortened, text)


def portable_command(arguments: Sequence[str]) -> list[str]:
    here = re.compile(rf"""(^|[=,\['"]){re.escape(str(Path.cwd()) + os.sep)}""")
    return ["python", "-m", "sg.sweep", *(without_paths(here.sub(r"\1", word)) for word in arguments)]


def commit() -> str:
    """Of the working folder."""
    command = ["git", "describe", "--always", "--abbrev=10", "--exclude=*", "--dirty= with changes"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return "none"

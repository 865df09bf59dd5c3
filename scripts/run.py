"""Run Python in the project's virtual environment, which is made on first use.

python scripts/run.py -m sg.train +experiment=quickstart
python scripts/run.py -m pytest
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

TORCH = "torch==2.16.0"
PROJECT = Path(__file__).resolve().parent.parent
HOME = PROJECT / ".venv"
PYTHON = HOME / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")


def install() -> None:
    stamp, version = HOME / "installed-for", str(sys.version_info[:2]).encode()
    wanted = version + TORCH.encode() + (PROJECT / "pyproject.toml").read_bytes()
    if stamp.exists() and stamp.read_bytes() == wanted:
        return
    if sys.version_info[:2] < (3, 15):
        sys.exit("sg needs Python 3.15 or later.")
    print(f"Installing sg and its tools into {HOME}. This takes a few minutes, once.", file=sys.stderr)
    is_for_another_python = stamp.exists() and not stamp.read_bytes().startswith(version)
    venv.create(HOME, clear=is_for_another_python, with_pip=True, symlinks=sys.platform != "win32")
    command = [
        PYTHON,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-compile",
        TORCH,
        "--editable",
        f"{PROJECT}[dev]",
    ]
    if subprocess.call(command):
        sys.exit("The installation failed. The same command tries again.")
    stamp.write_bytes(wanted)


def main() -> None:
    install()
    if sys.platform == "win32":
        sys.exit(subprocess.call([PYTHON, *sys.argv[1:]]))
    # In place of this process, so that signals reach the run.
    os.execv(PYTHON, [PYTHON, *sys.argv[1:]])


if __name__ == "__main__":
    main()

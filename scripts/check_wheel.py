"""Build the wheel from the source distribution, and train with it from another folder."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

PROJECT = Path(__file__).resolve().parent.parent


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        site = folder / "site"

        def python(*arguments: object) -> str:
            environment = {**os.environ, "PYTHONPATH": str(site)}
            command = [sys.executable, *map(str, arguments)]
            return subprocess.check_output(command, cwd=folder, env=environment, text=True)

        python("-m", "build", "--no-isolation", "--outdir", folder, PROJECT)
        python("-m", "pip", "install", "--no-deps", "--no-index", "--target", site, *folder.glob("*.whl"))
        used = python("-c", "from sg.runs.config.files import BUILT_IN; print(BUILT_IN)")
        if not Path(used.strip()).is_relative_to(site.resolve()):
            sys.exit(f"The configs came from {used.strip()}, not from the wheel.")
        python("-m", "sg.train", "+experiment=quickstart", "out_dir=run")
        python("-m", "sg.report", "run", "--out", "report")
        error = json.loads((folder / "run" / "summary.json").read_text())["test_error"]
        if error > 6:
            sys.exit(f"The wheel's quickstart has {error}% test error.")
        print(f"The wheel trains: {error:.1f}% test error.")


if __name__ == "__main__":
    main()

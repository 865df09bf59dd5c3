"""Times many short trials under `sg.sweep` and under Hydra's plain `--multirun`, and prints the ratio."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from sg.sweeps.local import cores


def timed(command: list[str], out_dir: Path) -> tuple[float, list[float]]:
    """The seconds from start to exit, and each finished trial's training seconds."""
    began = time.perf_counter()
    process = subprocess.run(
        [sys.executable, "-m", *command, f"out_dir={out_dir}"], capture_output=True, text=True
    )
    seconds = time.perf_counter() - began
    if process.returncode:
        sys.exit(process.stderr)
    return seconds, [json.loads(path.read_text())["train_seconds"] for path in out_dir.rglob("summary.json")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10, help="for each of the two methods")
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()
    trials = ["+experiment=quickstart", "device=cpu", "method=backprop,dni"]
    trials += [f"seed=range({options.seeds})", f"train.steps={options.steps}"]
    print(f"{2 * options.seeds} trials on {cores()} cores: {' '.join(trials)}")
    seconds = []
    with tempfile.TemporaryDirectory() as scratch:
        # The sweep goes first, so that a cold disk cache counts against it.
        for command in (["sg.sweep"], ["sg.train", "--multirun"]):
            total, training = timed([*command, *trials], Path(scratch, command[0]))
            if len(training) != 2 * options.seeds:
                sys.exit(f"{command[0]} ran {len(training)} trials.")
            print(
                f"{' '.join(command):<20} {total:6.1f} s; training, summed over trials: {sum(training):.1f} s"
            )
            seconds.append(total)
    print(f"Ratio: {seconds[1] / seconds[0]:.2f}")


if __name__ == "__main__":
    main()

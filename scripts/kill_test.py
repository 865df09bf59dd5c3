"""Kill training runs with SIGKILL at random moments, and compare the results with an undisturbed run's.

    python scripts/kill_test.py --kills 100 [overrides]

Every other kill is aimed at a checkpoint write, and each restart picks an executor at random. When a run
gets to its end, it is checked and the next one starts, until all kills have been dealt.
"""

import argparse
import importlib
import multiprocessing
import random
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from multiprocessing.process import BaseProcess
from pathlib import Path

import torch

from sg.runs import Config, RunFolder, compose, run

SETTINGS = [
    "device=cpu",
    "model.width=64",
    "model.dropout=0.1",
    "schedule.delay=2",
    "train.steps=300",
    "train.batch_size=32",
    "train.kernels=default",
    "train.log_every=10",
    "train.eval_every=40",
    "train.diagnose_every=30",
    "train.checkpoint_every=7",
]
# Imported once here, so that a restart costs a fork and not several seconds.
SLOW_IMPORTS = ["sg.runs.lifecycle", "torch._dynamo", "sklearn.datasets", "matplotlib.backends.backend_agg"]
CLOCKS = ("train_seconds", "wall_seconds")


@dataclass
class Tally:
    kills: int = 0
    during_writes: int = 0
    runs: int = 0


def start(config: Config, folder: Path) -> BaseProcess:
    process = multiprocessing.get_context("fork").Process(
        target=run, args=[replace(config, out_dir=str(folder))], kwargs={"progress": False}
    )
    process.start()
    return process


def write_stamp(folder: Path) -> int | None:
    """Identifies the checkpoint write that is under way, or that a kill has left unfinished."""
    try:
        return (folder / "checkpoints" / ".partial").stat().st_mtime_ns
    except FileNotFoundError:
        return None


def outcome(folder: Path) -> tuple[object, ...]:
    summary = RunFolder(folder).summary()
    if summary is None:
        sys.exit(f"The run in {folder} did not start.")
    rows = [{key: row[key] for key in row if key not in CLOCKS} for row in RunFolder(folder).metrics()]
    return summary["status"], summary["weights_sha256"], summary.get("test_loss"), rows


def finish_despite_kills(
    configs: list[Config], folder: Path, kills: int, longest_life: float, rng: random.Random, tally: Tally
) -> None:
    while True:
        stale = write_stamp(folder)
        process = start(rng.choice(configs), folder)
        if tally.kills < kills:
            process.join(rng.uniform(0, longest_life))
            while tally.kills % 2 and process.is_alive() and write_stamp(folder) in (None, stale):
                time.sleep(0.0001)
            process.kill()
        process.join()
        if process.exitcode == 0:
            return
        if process.exitcode != -9:
            sys.exit(f"A restart in {folder} ended with status {process.exitcode}.")
        tally.kills += 1
        tally.during_writes += write_stamp(folder) not in (None, stale)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_intermixed_args()
    torch.set_num_threads(1)
    for module in SLOW_IMPORTS:
        importlib.import_module(module)
    configs = [compose([*SETTINGS, f"executor={name}", *options.overrides]) for name in ("serial", "threads")]
    rng, tally = random.Random(options.seed), Tally()

    with tempfile.TemporaryDirectory() as scratch:
        began = time.perf_counter()
        start(configs[0], Path(scratch, "undisturbed")).join()
        longest_life = (time.perf_counter() - began) / 3
        expected = outcome(Path(scratch, "undisturbed"))
        while tally.kills < options.kills:
            folder = Path(scratch, f"run{tally.runs}")
            finish_despite_kills(configs, folder, options.kills, longest_life, rng, tally)
            tally.runs += 1
            if outcome(folder) != expected:
                sys.exit(f"After {tally.kills} kills, run {tally.runs} differs from the undisturbed one.")
    print(
        f"{tally.kills} kills ({tally.during_writes} during a checkpoint write) over {tally.runs} runs: "
        "the weights and the metrics equal the undisturbed run's."
    )


if __name__ == "__main__":
    main()

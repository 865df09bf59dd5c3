"""Times `sg.train` with one setting at a time, at a small and a large batch. Run it on an idle machine."""

import argparse
import logging
import tempfile
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

from sg.runs import RunFolder, compose, run

NETWORK = ["data=fashion_mnist", "model=fcn", "model.layers=5", "model.width=192"]
SETTINGS = {
    "None": [],
    "`train.clip=1`": ["train.clip=1"],
    "`train.accumulate=4`": ["train.accumulate=4"],
    "Two parameter groups": ["+groups.small.params=vectors", "+groups.small.lr=1e-4"],
    "`train.codec=int8`": ["train.codec=int8"],
    "`optim=muon`": ["optim=muon"],
    "Crops, flips and normalisation": ["data.crop=2", "data.flip=true", "data.normalize=true"],
    "A loss of your own": ["loss=torch.nn.functional.cross_entropy"],
    "`train.diagnose_every=10`": ["train.diagnose_every=10"],
    "`method=corrected`": ["method=corrected"],
    "`method=corrected schedule.delay=4`": ["method=corrected", "schedule.delay=4"],
    "`method=local`": ["method=local"],
    "`method=backprop`": ["method=backprop"],
}
ROWS, SKIPPED_ROWS = 7, 2


def step_milliseconds(overrides: list[str], batch: int, steps_a_row: int) -> float:
    """The median over rows of metrics, without the first ones, in which graphs are recorded."""
    with tempfile.TemporaryDirectory() as folder:
        length = [f"train.log_every={steps_a_row}", f"train.steps={ROWS * steps_a_row}", "train.eval_every=0"]
        run(
            compose([*overrides, *length, f"train.batch_size={batch}", f"out_dir={folder}"]),
            progress=False,
            plot=False,
        )
        rows: list[Any] = RunFolder(Path(folder)).metrics()
    seconds = {row["step"]: row["train_seconds"] for row in rows}
    ends = [seconds[row * steps_a_row] for row in range(SKIPPED_ROWS, ROWS + 1)]
    return 1e3 * median(after - before for before, after in pairwise(ends)) / steps_a_row


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    logging.disable(logging.WARNING)
    print("| Setting | Batch 24 | Batch 768 |\n|---|---:|---:|")
    for name, overrides in SETTINGS.items():
        small, large = (step_milliseconds([*NETWORK, *overrides], *size) for size in ((24, 50), (768, 20)))
        print(f"| {name} | {small:.1f} | {large:.1f} |", flush=True)


if __name__ == "__main__":
    main()

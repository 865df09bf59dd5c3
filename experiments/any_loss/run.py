"""How much of the gap from frozen stages to backprop does the default close, and what does matching add?

python -m experiments.any_loss.run [--tasks llama ...] [--seeds 0 1 2] [--split test]
"""

import argparse
import math
from functools import partial
from statistics import fmean

import torch
from torch import Tensor

import sg
from experiments.any_loss.tasks import TASKS
from sg.predictors import Critic

RATE, SCORED_BATCHES = 3e-3, 40


class Unmatched(Critic):
    """The default's head, at the same delay, learning from its own loss alone."""

    def distance(self, prediction: Tensor, target: Tensor) -> Tensor:
        return prediction.new_zeros(())


METHODS = {
    "frozen": sg.methods.Frozen,
    "backprop": sg.methods.Backprop,
    "default": sg.methods.DNI,
    "unmatched": partial(sg.methods.DNI, Unmatched),
    "corrected": sg.methods.Corrected,
}


def trained_score(name: str, method: str, seed: int, split: str, steps: int | None = None) -> float:
    torch.manual_seed(seed)
    task = TASKS[name]()
    steps = steps or task.steps
    engine = sg.Engine(
        task.model,
        task.cuts,
        example=task.draw("train"),
        loss=task.loss,
        method=METHODS[method](),
        optimizer=partial(torch.optim.Adam, lr=RATE),
        lr_schedule=lambda step: min((step + 1) / 20, (1 + math.cos(math.pi * step / steps)) / 2),
        executor="serial",
        kernels="default",
        seed=seed,
    )
    engine.run(task.draw("train") for _ in range(steps))

    def loss(split: str) -> Tensor:
        inputs, labels = task.draw(split)
        return task.loss(engine.predict(inputs), labels)

    torch.manual_seed(1000)
    with torch.no_grad():
        return fmean((task.score or loss)(split).item() for _ in range(SCORED_BATCHES))


def share(score: float, frozen: float, backprop: float) -> float:
    return (frozen - score) / (frozen - backprop)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--split", choices=["val", "test"], default="test")
    options = parser.parse_args()
    print("| Task | Frozen | Backprop | Default | By seed | Without matching | Corrected |")
    print("|---|---:|---:|---:|---|---:|---:|")
    for name in options.tasks:
        frozen, backprop, *others = (
            [trained_score(name, method, seed, options.split) for seed in options.seeds] for method in METHODS
        )
        ends = fmean(frozen), fmean(backprop)
        shares = [f"{share(fmean(each), *ends):.0%}" for each in others]
        by_seed = ", ".join(f"{each:.0%}" for each in map(share, others[0], frozen, backprop))
        cells = [name, *(f"{each:.3f}" for each in ends), shares[0], by_seed, *shares[1:]]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

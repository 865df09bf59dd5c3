"""Accuracy against wall time on MNIST when one stage is four times slower, locked and running freely."""

import argparse
import time
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

import sg
from sg.data import Data, mnist
from sg.engine.executors import Threads
from sg.models import FCN

SLOW_STAGE, SLOWDOWN, DELAY = 1, 4, 8


def give_each_stage_a_device(engine: sg.Engine, seconds: float) -> None:
    """Pad each stage's step to a fixed time by sleeping, as if each had hardware of its own."""
    for worker in engine.workers:
        duration = seconds * (SLOWDOWN if worker.stage.index == SLOW_STAGE else 1)

        def padded(*args: Any, train: Any = worker.train, duration: float = duration, **kwargs: Any) -> Any:
            end = time.perf_counter() + duration
            result = train(*args, **kwargs)
            time.sleep(max(0.0, end - time.perf_counter()))
            return result

        worker.train = padded  # type: ignore[method-assign]


def curve(
    data: Data, free: bool, seconds: float, step_seconds: float
) -> tuple[list[float], list[float], sg.Engine]:
    torch.manual_seed(0)
    batches = data.train.training_batches(64, seed=0)
    model = FCN(data.input_shape, 10, width=128)
    engine = sg.Engine(model, example=next(batches), delay=DELAY, free_running=free, executor=Threads(6))
    give_each_stage_a_device(engine, step_seconds)
    assert data.val is not None
    x, y = next(data.val.evaluation_batches(len(data.val)))
    times, errors = [0.0], []
    while times[-1] < seconds:
        started = time.perf_counter()
        engine.run(batches, stop=lambda started=started: time.perf_counter() - started > seconds / 10)  # type: ignore[misc]
        times.append(times[-1] + time.perf_counter() - started)
        errors.append(100 * (engine.predict(x).argmax(1) != y).float().mean().item())
    return times[1:], errors, engine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path)
    parser.add_argument("--seconds", type=float, default=25)
    parser.add_argument("--step-ms", type=float, default=15)
    options = parser.parse_args()
    data, figure = mnist(), Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, free in (("locked", False), ("free running", True)):
        times, errors, engine = curve(data, free, options.seconds, options.step_ms / 1e3)
        turns = [sum(word[stage] == "1" for word in engine.order.taken) or engine.step for stage in range(4)]
        print(f"{name}: {errors[-1]:.2f}% validation error after {times[-1]:.1f} s; updates by stage {turns}")
        axes.plot(times, errors, marker="o", label=name)
    axes.set(
        xlabel="seconds", ylabel="validation error (%)", title=f"MNIST, stage {SLOW_STAGE} slowed fourfold"
    )
    axes.legend()
    figure.savefig(options.picture, dpi=110)


if __name__ == "__main__":
    main()

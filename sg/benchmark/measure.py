"""Times contenders in turns, so that a machine's changing speed falls on all alike."""

import gc
from statistics import median, quantiles
from typing import Any

import torch

from sg.benchmark.contenders import COMMAND
from sg.benchmark.resources import close_and_measure_graphs, peak_bytes
from sg.benchmark.workload import EngineTrainer, Trainer, seconds_per_step

ROUNDS = 5
# Enough for the engine to have made its graphs.
_WARM_UP_STEPS = {"cpu": 16, "cuda": 50}
# Each turn fills and drains the engine's pipeline, as sg.train does every 50 steps.
_FEWEST_STEPS, _MOST_STEPS = 8, 500


def measure(trainers: dict[str, Trainer], device: torch.device, seconds: float) -> dict[str, dict[str, Any]]:
    """Each trainer's milliseconds a step, from about `seconds` of timed steps in all."""
    steps = {}
    for name, trainer in trainers.items():
        if name != COMMAND:
            trainer(_WARM_UP_STEPS[device.type])
        fitting = round(seconds / ROUNDS / len(trainers) / seconds_per_step(trainer, 4, device))
        steps[name] = min(_MOST_STEPS, max(_FEWEST_STEPS, fitting))
    times: dict[str, list[float]] = {name: [] for name in trainers}
    for turn in range(ROUNDS):
        for name in list(trainers)[:: -1 if turn % 2 else 1]:
            gc.collect()
            times[name].append(1e3 * seconds_per_step(trainers[name], steps[name], device))
    results: dict[str, dict[str, Any]] = {}
    for name, trainer in trainers.items():
        low, _, high = quantiles(times[name], n=4, method="inclusive")
        results[name] = {
            "median_ms": median(times[name]),
            "interquartile_ms": high - low,
            "rounds_ms": times[name],
            "steps_a_round": steps[name],
            "peak_bytes": None if name == COMMAND else peak_bytes(trainer, device),
        }
        if isinstance(trainer, EngineTrainer):
            results[name]["engine"] = trainer.engine.describe()
            results[name]["peak_bytes"] += close_and_measure_graphs(trainer.engine)
    return results

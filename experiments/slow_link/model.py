"""A model, not a measurement: the time to a target at 8 to 64 stages and 1B to 10B parameters.

Two things in it are measured, on the small GPT in two stages: what a method adds to a stage's work, and how
many more steps it needs at a given delay. The constants below are assumptions.
"""

import json
import math
import time
from itertools import product

import numpy as np
from task import batches, new_engine, new_model
from tune import REFERENCE_BATCH, TUNED

FLOPS, BLOCKS = 100e12, 64
MICRO_BATCH, UPDATE = 4096, 2**19
"""In tokens."""
LINKS = {"200 Mb/s, 50 ms": (200e6, 0.05), "10 Gb/s, 50 ms": (10e9, 0.05), "10 Gb/s, 0.1 ms": (10e9, 1e-4)}
METHODS = ("corrected", "dni", "local", "delayed")


def step_seconds(method: str) -> float:
    """Of both stages, in processor time, which a busy machine hardly changes."""
    with new_engine(new_model(), method, REFERENCE_BATCH, 1e-3, 200, 2, executor="serial") as engine:
        source = batches(REFERENCE_BATCH)
        engine.run(source, 15)
        began = time.process_time()
        engine.run(source, 30)
        return (time.process_time() - began) / 30


def extra_steps(method: str, delay: int) -> float:
    """Over backprop's at that batch size, and never under. Interpolated up to the longest measured delay."""
    rows = json.loads(TUNED.read_text())["settings"]
    backprop = {row["batch"]: row["steps"] for row in rows if row["method"] == "backprop"}
    own = [row for row in rows if row["method"].startswith(method) and row["steps"]]
    points = sorted((row["delay"], max(1, row["steps"] / backprop[row["batch"]])) for row in own)
    if not points:
        return math.inf
    if method == "local":  # it waits for nothing
        return min(ratio for _, ratio in points)
    return float(np.interp(delay, *zip(*points, strict=True), right=math.inf))


def seconds(
    parameters: float, stages: int, link: tuple[float, float], costs: dict[str, float]
) -> dict[str, float]:
    """For as much progress as one update of backprop makes. Everything travels in 8 bits."""
    bits, latency = link
    width, count = math.sqrt(parameters / (12 * BLOCKS)), UPDATE // MICRO_BATCH
    compute, transfer = 6 * parameters / stages * MICRO_BATCH / FLOPS, 8 * MICRO_BATCH * width / bits
    ring = 2 * (stages - 1) * (8 * parameters / stages / bits + latency)
    # One micro-batch through every stage and back, but for the last stage's own work.
    round_trip = (stages - 1) * (compute + 2 * (transfer + latency))
    found = {"pipelining": count * max(compute, transfer) + round_trip, "DDP": max(count * compute, ring)}
    for method, cost in costs.items():
        update = count * max(cost * compute, transfer)
        # A predictor's target comes from the next stage, and a true gradient from the last.
        late = round_trip / (stages - 1) if method == "dni" else round_trip
        found[method] = update * extra_steps(method, math.ceil(late / update))
    return found


def main() -> None:
    backprop = step_seconds("backprop")
    # All that a method adds falls on the first of the two stages.
    costs = {method: max(1, 2 * step_seconds(method) / backprop - 1) for method in METHODS}
    print("A stage's work, over backprop's:", ", ".join(f"{name} {each:.2f}" for name, each in costs.items()))
    print("\n| Link | Parameters | Stages | Pipelining, s | DDP |", " | ".join(METHODS), "| Fastest |")
    print("|---|" + "---:|" * (4 + len(METHODS)) + "---|")
    for (name, link), parameters, stages in product(LINKS.items(), (1e9, 1e10), (8, 64)):
        found = seconds(parameters, stages, link, costs)
        base = found["pipelining"]
        speeds = " | ".join(f"{base / found[each]:.2f}" for each in ("DDP", *METHODS))
        best = min(found, key=found.__getitem__)
        print(f"| {name} | {parameters / 1e9:.0f}B | {stages} | {base:.1f} | {speeds} | {best} |")


if __name__ == "__main__":
    main()

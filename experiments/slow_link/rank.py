"""What both hosts run for one link: choose each system's fastest settings, and time it to the target."""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from systems import Tuned, data_parallel, decoupled, pipelined
from task import new_model, validation_loss
from tune import TUNED

CODECS = ["int8", "bf16", None]
SCHEDULES = ["GPipe x 2", "GPipe x 1", "GPipe x 4", "1F1B x 2", "1F1B x 4"]
SYSTEMS: dict[str, tuple[Callable[..., Any], str, dict[str, list[Any]]]] = {
    "pipelining": (pipelined, "backprop", {"schedule": SCHEDULES}),
    "DDP": (data_parallel, "backprop", {}),
    **{name: (decoupled, name, {}) for name in ("corrected", "dni", "local", "delayed", "backprop")},
}
TRIAL_SECONDS, LONGER, ATTEMPTS = 0.5, 1.05, 3
Settings = dict[str, Any]


def on_both(value: float) -> float:
    """Rank 0's, so that the ranks make the same choices."""
    shared = torch.tensor(value, dtype=torch.float64)
    dist.broadcast(shared, 0)
    return shared.item()


def timed(train: Callable[[int], Any], steps: int) -> float:
    began = time.perf_counter()
    train(steps)
    return on_both(time.perf_counter() - began)


def step_seconds(trainer: Callable[..., Any], settings: Settings) -> float:
    """From a short trial. sg's pipeline fills and drains in each call, which is subtracted."""
    with trainer(new_model(), **settings) as train:
        train(2)  # set-up, and the final order of DDP's buckets
        one = timed(train, 1)
        if trainer is not decoupled:
            steps = max(2, round(TRIAL_SECONDS / one))
            return timed(train, steps) / steps
        steps = max(4, 3 * settings["tuned"].delay, round(TRIAL_SECONDS / one))
        return (timed(train, steps + 1) - one) / steps


def fastest(trainer: Callable[..., Any], choices: dict[str, list[Any]]) -> Settings:
    """One setting after another, by the time that the trials promise."""
    promised: dict[tuple[Any, ...], float] = {}

    def seconds(settings: Settings) -> float:
        if (key := tuple(settings.values())) not in promised:
            promised[key] = settings["tuned"].steps * step_seconds(trainer, settings)
        return promised[key]

    best = {name: values[0] for name, values in choices.items()}
    # The schedule and the batch size depend on each other.
    for name in (*choices, *(["tuned"] if "schedule" in choices else [])):
        best = min((best | {name: value} for value in choices[name]), key=seconds)
    return best


def to_target(trainer: Callable[..., Any], settings: Settings, target: float) -> dict[str, Any]:
    """A codec or another order of sums may just miss the target. Then a longer run is timed."""
    for attempt in range(ATTEMPTS):
        tuned = settings["tuned"]._replace(steps=round(settings["tuned"].steps * LONGER**attempt))
        model = new_model()
        with trainer(model, **settings | {"tuned": tuned}) as train:
            dist.barrier()
            seconds = timed(train, tuned.steps)
        if (loss := on_both(validation_loss(model))) <= target:
            break
    return {**settings, "tuned": tuned._asdict(), "seconds": seconds, "loss": loss, "reached": loss <= target}


def report(system: str, result: dict[str, Any]) -> None:
    if dist.get_rank() == 0:
        print(json.dumps([system, result]), flush=True)


def on_the_shaped_link(names: list[str]) -> None:
    stored = json.loads(TUNED.read_text())
    for name in names:
        trainer, method, more = SYSTEMS[name]
        rows = [
            Tuned(**row) for row in stored["settings"] if row["method"].startswith(method) and row["steps"]
        ]
        if rows:
            settings = fastest(trainer, {"tuned": rows, "codec": CODECS, **more})
            report(name, to_target(trainer, settings, stored["target"]))


def on_a_simulated_link(link: dict[str, float], shaped: dict[str, Any]) -> None:
    """The first quarter of each of sg's runs."""
    for name, result in shaped.items():
        if SYSTEMS[name][0] is decoupled:
            tuned = Tuned(**result["tuned"])
            with decoupled(new_model(), tuned, result["codec"], link) as train:
                report(name, {"simulated_step_ms": 1e3 * timed(train, tuned.steps // 4) / (tuned.steps // 4)})


if __name__ == "__main__":
    dist.init_process_group("gloo")
    function, *arguments = json.loads(sys.argv[1])
    {"shaped": on_the_shaped_link, "simulated": on_a_simulated_link}[function](*arguments)
    dist.barrier()
    dist.destroy_process_group()

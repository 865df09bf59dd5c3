"""Find each setting's best rate, and the steps that it needs to reach the target. Writes tuned.json.

It runs on the serial executor, since results do not depend on the executor. Both peers compute backprop's
update, so they share its rows. Finished trials are read from the file, so the search can be interrupted.
"""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from task import METHODS, batches, new_engine, new_model, validation_loss

TUNED = Path(__file__).with_name("tuned.json")
REFERENCE_BATCH, REFERENCE_STEPS, LATE = 16, 1200, 0.8
FIRST_RATE, RATE_STEP = 0.016, 2
LADDER = 1.1
"""The lengths of run that are tried differ by powers of this."""
TOP_RUNG = 10
"""A setting is given up if a run so much longer than the first misses the target too."""


class Setting(NamedTuple):
    method: str
    batch: int
    delay: int


# Delay 10 hides a round trip of 100 ms at batch 16, and 5 at batch 32.
# Delay 2 is for short links, and for larger batches.
SETTINGS = [
    *(Setting("backprop", batch, 0) for batch in (16, 32, 64, 128, 256)),
    *(Setting(method, 16, 10) for method in ("local", "corrected", "dni")),
    Setting("local", 32, 5),
    *(Setting(method, 16, 2) for method in ("delayed", "dni", "corrected")),
    Setting("delayed", 64, 2),
]


class Search:
    def __init__(self) -> None:
        self.stored: dict[str, Any] = json.loads(TUNED.read_text()) if TUNED.exists() else {"trials": {}}

    def loss(self, setting: Setting, rate: float, steps: int, stop_at: int | None = None) -> float:
        key = f"{setting.method}/{setting.batch}/{setting.delay}/{rate:g}/{stop_at or steps} of {steps}"
        if key not in self.stored["trials"]:
            model = new_model()
            method, batch, delay = setting
            with new_engine(model, method, batch, rate, steps, delay, executor="serial") as engine:
                engine.run(batches(batch), stop_at or steps)
            self.stored["trials"][key] = round(validation_loss(model), 4)
            print(key, self.stored["trials"][key], flush=True)
            self.save()
        return self.stored["trials"][key]

    def save(self) -> None:
        TUNED.write_text(json.dumps(self.stored, indent=1) + "\n")

    def best_rate(self, setting: Setting, steps: int) -> float:
        """Until both neighbours are worse."""
        rate = FIRST_RATE
        for factor in (1 / RATE_STEP, RATE_STEP):
            while self.loss(setting, rate * factor, steps) < self.loss(setting, rate, steps):
                rate *= factor
        return rate

    def tuned(self, setting: Setting, target: float) -> dict[str, Any]:
        # Larger batches need fewer steps, but not in proportion.
        first = round(LATE * REFERENCE_STEPS * (REFERENCE_BATCH / setting.batch) ** 0.7)
        if setting.method == "delayed":
            kinds = [setting._replace(method=name) for name in METHODS if name.startswith("delayed")]
            setting = min(kinds, key=lambda kind: self.loss(kind, FIRST_RATE / RATE_STEP, first))
        rate = self.best_rate(setting, first)

        def steps_at(rung: int) -> int:
            return round(first * LADDER**rung)

        rung = lowest_rung(lambda rung: self.loss(setting, rate, steps_at(rung)) - target, TOP_RUNG)
        return {**setting._asdict(), "rate": rate, "steps": None if rung is None else steps_at(rung)}


def lowest_rung(excess: Callable[[int], float], top: int) -> int | None:
    """Where `excess` falls to zero. It jumps as if each rung gained 0.02, and stays inside its bracket."""
    rung, failed, passed = 0, -math.inf, math.inf
    while passed - failed > 1:
        if excess(rung) <= 0:
            passed = rung
        elif rung == top:
            return None
        else:
            failed = rung
        rung = int(min(max(rung + math.ceil(excess(rung) / 0.02), failed + 1), passed - 1, top))
    return int(passed)


def main() -> None:
    search, reference = Search(), Setting("backprop", REFERENCE_BATCH, 0)
    rate = search.best_rate(reference, REFERENCE_STEPS)
    target = search.loss(reference, rate, REFERENCE_STEPS, stop_at=round(LATE * REFERENCE_STEPS))
    search.stored |= {"target": target, "settings": []}
    for setting in SETTINGS:
        search.stored["settings"].append(search.tuned(setting, target))
        search.save()


if __name__ == "__main__":
    main()

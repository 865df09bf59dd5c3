"""Learning-rate schedules."""

import math

from sg.runs.config.schema import RateSchedule


def rate_factor(schedule: RateSchedule, step: int) -> float:
    """The factor on the rate at `step`, counted from 0. Past the horizon it keeps its last value."""
    assert schedule.horizon is not None
    warmed = min(1.0, (step + 1) / schedule.warmup) if schedule.warmup else 1.0
    if schedule.kind == "step":
        return warmed * schedule.factor ** sum(step >= round(at * schedule.horizon) for at in schedule.drops)
    if schedule.kind == "cosine" and step >= schedule.warmup:
        done = min(1.0, (step - schedule.warmup) / max(1, schedule.horizon - schedule.warmup))
        return schedule.factor + (1 - schedule.factor) * (1 + math.cos(math.pi * done)) / 2
    return warmed

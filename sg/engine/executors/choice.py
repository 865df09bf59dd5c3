"""Picks an executor. The rule uses no timings, so one machine always picks the same."""

from collections.abc import Callable, Sequence

import torch

from sg.engine import executors
from sg.engine.executors import Executor, Serial, Streams, Threads
from sg.errors import unknown
from sg.stages.schedule import Plan, overlaps

# Below this many floating-point operations in a stage's forward pass, threads mostly wait for the GIL.
_SMALLEST_STAGE = 2e6
# Above this share of the work, one stage on one core would set the pace.
_LARGEST_SHARE = 0.7


def choose_executor(
    choice: str | Executor,
    device: torch.device,
    plan: Plan,
    costs: Sequence[float],
    free: bool,
    lock_step: Callable[[], bool],
) -> Executor:
    """`lock_step` says whether the stages share state, so that they could not run side by side."""
    if isinstance(choice, Executor):
        return choice
    kinds = {name.lower(): getattr(executors, name) for name in executors.__all__ if name != "Executor"}
    if choice in kinds:
        return kinds[choice]()
    if choice != "auto":
        raise unknown("executor", choice, ["auto", *kinds])
    if device.type == "cuda":
        return Streams()
    total = sum(costs)
    worthwhile = total >= _SMALLEST_STAGE * len(costs) and max(costs) <= _LARGEST_SHARE * total
    if (
        device.type == "cpu"
        and torch.get_num_threads() > 1
        and (free or (overlaps(plan) and worthwhile and not lock_step()))
    ):
        return Threads()
    return Serial()

"""Lets a stage go on with earlier inputs while the stage before it is busy."""

from typing import Any

from sg.errors import UsageError
from sg.methods.base import Result, Worker, forward_op
from sg.partition.paused import portable
from sg.stages.schedule import Op, PlanContext
from sg.stages.stage import Stage

MAX_BUFFER = 1000


def checked_buffer(size: int) -> int:
    if not 1 <= size <= MAX_BUFFER:
        raise UsageError(f"A replay buffer holds 1 to {MAX_BUFFER} batches, not {size}.")
    return size


def is_active(context: PlanContext, stage: int) -> bool:
    return context.active is None or context.active[stage]


def training_ops(context: PlanContext, stage: int, *writes: tuple[str, int]) -> list[Op]:
    """The stage's "train" operation, or what takes its place when it or the stage before it is busy."""
    op = forward_op(context, stage, "train", *writes)
    if context.active is None or stage == 0:
        return [op] if is_active(context, stage) else []
    if not is_active(context, stage):
        return [Op(stage, "remember", op.reads)] if is_active(context, stage - 1) else []
    return [op._replace(name="replay", reads=op.reads if is_active(context, stage - 1) else ())]


class ReplayingWorker(Worker):
    """Keeps its last `buffer` inputs, and trains on the least used; among those, on the newest."""

    def __init__(self, stage: Stage, buffer: int) -> None:
        super().__init__(stage)
        self.buffer = buffer

    def remember(self, step: int, activation: Any) -> Result:
        entries = [{"uses": 0, "message": portable(activation)}, *self.memory.get("replay", [])]
        self.memory["replay"] = entries[: self.buffer]
        return {}

    def replay(self, step: int, activation: Any = None) -> Result:
        if activation is not None:
            self.remember(step, activation)
        entry = min(self.memory["replay"], key=lambda entry: entry["uses"])
        entry["uses"] += 1
        return self.train(step, activation=entry["message"])

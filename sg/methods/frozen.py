"""The floor for every method: no gradient crosses a cut."""

from collections.abc import Sequence
from typing import Any

from sg.engine.schedule import Plan, Turn
from sg.engine.stage import Stage
from sg.methods.base import Method, Worker, forward_op


class Frozen(Method):
    """Only the last stage learns. The others keep their weights, though BatchNorm tracks its statistics."""

    def workers(self, stages: Sequence[Stage], example: tuple[Any, Any]) -> list[Worker]:
        return [_Worker(stage) for stage in stages]

    def plan(self, turn: Turn) -> Plan:
        last = turn.stages - 1
        return tuple(
            forward_op(turn, stage, "train" if stage == last else "coast") for stage in range(turn.stages)
        )


class _Worker(Worker):
    sends_gradient = False

"""The floor for every method: no gradient crosses a cut."""

from collections.abc import Sequence
from typing import Any

from sg.methods.base import Method, Worker, forward_op
from sg.stages.schedule import Plan, PlanContext
from sg.stages.stage import Stage


class Frozen(Method):
    """Only the last stage learns. The others keep their weights, though BatchNorm tracks its statistics."""

    def workers(self, stages: Sequence[Stage], example: tuple[Any, Any]) -> list[Worker]:
        return [FrozenWorker(stage) for stage in stages]

    def plan(self, context: PlanContext) -> Plan:
        last = context.stages - 1
        return tuple(
            forward_op(context, stage, "train" if stage == last else "forward_no_grad")
            for stage in range(context.stages)
        )


class FrozenWorker(Worker):
    sends_gradient = False

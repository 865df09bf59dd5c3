"""Ordinary backpropagation, one stage at a time."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from sg.methods.base import Gradients, Method, Result, Worker, forward_op, locked_plan, to_previous
from sg.stages.schedule import Op, Plan, PlanContext
from sg.stages.stage import Stage, Tape


class Backprop(Method):
    """Exact gradients. Every stage waits for the loss, so the delay has no effect."""

    end_to_end = True

    def workers(self, stages: Sequence[Stage], example: tuple[Any, Any]) -> list[Worker]:
        return [BackpropWorker(stage) for stage in stages]

    def plan(self, context: PlanContext) -> Plan:
        if not context.clips or context.stages == 1:
            return locked_plan(context)
        # The norm grows on its way back. Stage 0 then has the whole, and sends it to all.
        stages = range(context.stages)
        ops = [forward_op(context, stage, "forward", ("tape", stage)) for stage in stages]
        for stage in reversed(stages):
            reads = ("tape",) if stage == stages[-1] else ("tape", "gradient", "later_norm")
            writes = to_previous(stage, "gradient", "later_norm") or [("norm", each) for each in stages]
            ops.append(Op(stage, "measure", reads, (("update", stage), *writes)))
        return (*ops, *(Op(stage, "apply_clipped", ("update", "norm")) for stage in stages))


class BackpropWorker(Worker):
    """Can also hold its update back until the norm of the whole model's gradient is known."""

    def measure(
        self, step: int, tape: Tape, gradient: Gradients | None = None, later_norm: Tensor | None = None
    ) -> Result:
        found = self.stage.backward(step, tape, gradient)
        update, norm = self.stage.part.learner.measure(found.parameters, later_norm)
        return {"update": update, "gradient": found.inputs, "later_norm": norm, "norm": norm}

    def apply_clipped(self, step: int, update: Gradients, norm: Tensor | None) -> Result:
        self.stage.part.learner.apply_measured(update, norm)
        return {}

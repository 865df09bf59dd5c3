"""Ordinary backpropagation, one stage at a time."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from torch import Tensor

from sg.methods.base import Gradients, Method, Result, Worker, forward_op, locked_plan, merged, to_previous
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
        return _clipping_plan(context._replace(batch=0))


@lru_cache(maxsize=16)
def _clipping_plan(context: PlanContext) -> Plan:
    """The norm grows on its way back. Stage 0 then has the whole, and sends it to the others."""
    last, back = context.stages - 1, ("gradient", "later_norm")
    others = range(1, context.stages)
    return (
        *(forward_op(context, stage, "forward", ("tape", stage)) for stage in range(last)),
        forward_op(context, last, "forward_and_measure", ("update", last), *to_previous(last, *back)),
        *(
            Op(stage, "measure", ("tape", *back), (("update", stage), *to_previous(stage, *back)))
            for stage in reversed(others[:-1])
        ),
        Op(0, "measure_and_apply", ("tape", *back), tuple(("norm", stage) for stage in others)),
        *(Op(stage, "apply_clipped", ("update", "norm")) for stage in others),
    )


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

    def forward_and_measure(self, step: int, **message: Any) -> Result:
        result = self.forward(step, **message)
        return merged(result, self.measure(step, result["tape"]))

    def measure_and_apply(self, step: int, **messages: Any) -> Result:
        result = self.measure(step, **messages)
        self.apply_clipped(step, result["update"], result["norm"])
        return result

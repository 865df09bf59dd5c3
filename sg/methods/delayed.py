"""Delayed true gradients: DDG and Features Replay (Huo et al. 2018, both)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sg.methods.base import Gradients, Method, Result, Worker, forward_op, to_previous
from sg.partition.paused import portable
from sg.partition.probe import kept_buffers
from sg.stages.schedule import Op, Plan, PlanContext
from sg.stages.stage import Stage, Tape


@dataclass
class Delayed(Method):
    """A stage with n stages after it updates from the gradient of the batch n x delay steps back.

    That is the exact gradient at the weights that made the batch's forward pass (DDG). With `recompute`, the
    stage keeps only its input, and runs forward again with its current weights (Features Replay).
    """

    recompute: bool = False

    def workers(self, stages: Sequence[Stage], example: tuple[Any, Any]) -> list[Worker]:
        return [DelayedWorker(stage) for stage in stages]

    def plan(self, context: PlanContext) -> Plan:
        last = context.stages - 1
        first, kept = ("keep_input", "input") if self.recompute else ("stash_weights", "tape")
        ops = [forward_op(context, stage, first, (kept, stage)) for stage in range(last)]
        ops.append(forward_op(context, last, "train", *to_previous(last, "gradient")))
        for stage in reversed(range(last)):
            lag, back = (last - stage) * context.delay, to_previous(stage, "gradient")
            if self.recompute:
                ops.append(Op(stage, "recompute", ("input", "gradient"), back, lag=lag))
            else:
                ops.append(
                    Op(stage, "differentiate", ("tape", "gradient"), (("update", stage), *back), slack=lag)
                )
                ops.append(Op(stage, "apply", ("update",), lag=lag))
        return tuple(ops)


class DelayedWorker(Worker):
    """Keeps a forward pass, or its input, until the true gradient arrives."""

    def stash_weights(self, step: int, **message: Any) -> Result:
        return self.forward(step, stash=True, **message)

    def differentiate(self, step: int, tape: Tape, gradient: Gradients) -> Result:
        found = self.stage.backward(step, tape, gradient)
        return {"update": found.parameters, "gradient": found.inputs}

    def apply(self, step: int, update: Gradients) -> Result:
        self.stage.part.learner.apply(update)
        return {}

    def keep_input(self, step: int, **message: Any) -> Result:
        kept = portable(next(iter(message.values())))
        return {**self.forward_no_grad(step, **message), "input": kept}

    def recompute(self, step: int, input: Any, gradient: Gradients) -> Result:
        # The same batch number gives the same dropout masks. BatchNorm must not count the batch twice.
        with kept_buffers(self.stage.part.module):
            return self.backward(step, self.forward(step, activation=input)["tape"], gradient)

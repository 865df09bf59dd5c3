"""Delayed true gradients: DDG and Features Replay (Huo et al. 2018, both), and two remedies for the delay."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sg.errors import UsageError, unknown
from sg.methods.base import Gradients, Method, Result, Worker, forward_op, to_previous
from sg.partition.paused import portable
from sg.partition.probe import kept_buffers
from sg.stages.schedule import Op, Plan, PlanContext
from sg.stages.stage import Stage, Tape

COMPENSATIONS = ("none", "error_feedback", "look_ahead")


@dataclass
class Delayed(Method):
    """A stage with n stages after it updates from the gradient of the batch n x delay steps back.

    That is the exact gradient at the weights that made the batch's forward pass (DDG). With `recompute`, the
    stage keeps only its input, and runs forward again with its current weights (Features Replay). With
    `constant`, every stage is `delay` steps late, the last one too.

    `compensation` uses the optimiser's last step. "error_feedback" adds the difference between the new step
    and that one (Zmushko et al. 2026). "look_ahead" runs forward at the weights that would come of taking it
    once for each step that the stage is late (PipeOptim, Guan et al. 2023).
    """

    recompute: bool = False
    constant: bool = False
    compensation: str = "none"

    def __post_init__(self) -> None:
        if self.compensation not in COMPENSATIONS:
            raise unknown("compensation", self.compensation, COMPENSATIONS)
        if self.constant and self.recompute:
            raise UsageError("A constant delay needs the stashed weights, so set recompute to false.")

    def workers(self, stages: Sequence[Stage], example: tuple[Any, Any]) -> list[Worker]:
        return [
            DelayedWorker(stage)
            if self.compensation == "none" or (stage.is_last and not self.constant)
            else CompensatingWorker(stage)
            for stage in stages
        ]

    def plan(self, context: PlanContext) -> Plan:
        last = context.stages - 1
        lags = [
            context.delay * (1 if self.constant else last - stage) for stage in range(last + self.constant)
        ]
        first, kept = ("keep_input", "input") if self.recompute else ("stash_weights", "tape")
        ops = []
        for stage, lag in enumerate(lags):
            args = (lag,) if lag and self.compensation == "look_ahead" else ()
            ops.append(forward_op(context, stage, first, (kept, stage), args=args))
        if not self.constant:
            ops.append(forward_op(context, last, "train", *to_previous(last, "gradient")))
        for stage, lag in reversed(list(enumerate(lags))):
            reads, back = (kept, "gradient") if stage < last else (kept,), to_previous(stage, "gradient")
            feedback = (True,) if lag and self.compensation == "error_feedback" else ()
            if self.recompute:
                ops.append(Op(stage, "recompute", reads, back, lag=lag, args=feedback))
            else:
                ops.append(Op(stage, "differentiate", reads, (("update", stage), *back), slack=lag))
                ops.append(Op(stage, "apply", ("update",), lag=lag, args=feedback))
        return tuple(ops)


class DelayedWorker(Worker):
    """Keeps a forward pass, or its input, until the true gradient arrives."""

    def stash_weights(self, step: int, **message: Any) -> Result:
        return self.forward(step, stash=True, **message)

    def differentiate(self, step: int, tape: Tape, gradient: Gradients | None = None) -> Result:
        found = self.stage.backward(step, tape, gradient)
        return {"update": found.parameters, "gradient": found.inputs}

    def apply(self, step: int, *, update: Gradients) -> Result:
        self.stage.part.learner.apply(update)
        return {}

    def keep_input(self, step: int, **message: Any) -> Result:
        kept = portable(next(iter(message.values())))
        return {**self.forward_no_grad(step, **message), "input": kept}

    def recompute(self, step: int, *args: Any, input: Any, gradient: Gradients) -> Result:
        # The same batch number gives the same dropout masks. BatchNorm must not count the batch twice.
        with kept_buffers(self.stage.part.module):
            result = self.differentiate(step, self.forward(step, activation=input)["tape"], gradient)
        return result | self.apply(step, *args, update=result["update"])


class CompensatingWorker(DelayedWorker):
    """Remembers how far the optimiser last moved each weight."""

    def __init__(self, stage: Stage) -> None:
        super().__init__(stage)
        self.weights = stage.part.learner.parameters
        holder = nn.Module()
        for index, weight in enumerate(self.weights):
            holder.register_buffer(str(index), torch.zeros_like(weight))
        self.last_step: list[Tensor] = list(stage.add("last step", holder).module.buffers())

    def stash_weights(self, step: int, ahead: int = 0, **message: Any) -> Result:
        with self._looking_ahead(ahead):
            return super().stash_weights(step, **message)

    def keep_input(self, step: int, ahead: int = 0, **message: Any) -> Result:
        with self._looking_ahead(ahead):
            return super().keep_input(step, **message)

    def apply(self, step: int, error_feedback: bool = False, *, update: Gradients) -> Result:
        self.stage.part.learner.around_update = partial(self._noting_step, error_feedback)
        return super().apply(step, update=update)

    @contextmanager
    def _noting_step(self, error_feedback: bool) -> Iterator[None]:
        before = [weight.detach().clone() for weight in self.weights]
        yield
        with torch.no_grad():
            for weight, old, last_step in zip(self.weights, before, self.last_step, strict=True):
                new_step = weight - old
                if error_feedback:
                    weight.add_(new_step - last_step)
                last_step.copy_(new_step)

    @contextmanager
    def _looking_ahead(self, steps: int) -> Iterator[None]:
        weights = [weight.detach() for weight in self.weights] if steps else []
        before = [weight.clone() for weight in weights]
        for weight, last_step in zip(weights, self.last_step, strict=False):
            weight.add_(last_step, alpha=steps / self.stage.part.settings.recipe.accumulate)
        yield
        for weight, old in zip(weights, before, strict=True):
            weight.copy_(old)

"""Corrected synthetic gradients: update at once from the SG, and add what it missed when that is known."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sg.methods.base import Gradients, Result, Worker, forward_op, merged, to_previous
from sg.methods.dni import DNIWorker, Predicting
from sg.predictors.rule import SyntheticGradient
from sg.stages.schedule import Op, Plan, PlanContext
from sg.stages.stage import Stage, Tape
from sg.trees import detached


@dataclass
class Corrected(Predicting):
    """A stage with n stages after it gets a batch's true gradient τ = n x delay steps late.

    Its optimiser is given `SG(t) + true(t - τ) - SG(t - τ)`, each as a gradient of the stage's parameters.
    """

    def make_worker(self, stage: Stage, cuts: Sequence[str]) -> Worker:
        return CorrectedWorker(stage, self, cuts)

    def plan(self, context: PlanContext) -> Plan:
        last = context.stages - 1
        lags = [(last - stage) * context.delay for stage in range(last)]
        ops = [
            forward_op(context, stage, "train_ahead", ("estimate", stage), args=(context.batch >= lag,))
            for stage, lag in enumerate(lags)
        ]
        ops.append(forward_op(context, last, "train", *to_previous(last, "gradient")))
        for stage, lag in reversed(list(enumerate(lags))):
            writes = (("residual", stage), *to_previous(stage, "gradient"))
            ops.append(Op(stage, "differentiate", ("estimate", "gradient"), writes, slack=lag))
            ops.append(Op(stage, "correct", ("residual",), lag=lag, current_rate=True))
        return tuple(ops)


class CorrectedWorker(DNIWorker):
    """Goes backward twice through each forward pass: from the SG, and later from the true gradient."""

    def __init__(self, stage: Stage, method: Corrected, cuts: Sequence[str]) -> None:
        super().__init__(stage, method, cuts)
        self.held: list[list[Tensor | None]] = [[None] * len(part.learner.parameters) for part in stage.parts]
        """Each part's gradients from `train_ahead`, for the `correct` of the same tick."""

    def train_ahead(self, step: int, residual_is_due: bool, **message: Any) -> Result:
        result = self.forward(step, stash=True, **message)
        tape = result["tape"]
        prediction = self.predict(step, detached(tape.outputs), tape.labels, stash=True)
        found = self.stage.backward(
            step, tape._replace(inputs=[]), None, prediction.inject, retain_graph=True
        )
        early = [found.parameters, self._label_gradients(step, prediction)]
        for part, held, gradients in zip(self.stage.parts, self.held, early, strict=True):
            if residual_is_due:
                held[:] = map(_copied, gradients, held)
            else:
                part.learner.apply(gradients)
        return {**result, "estimate": (tape, prediction, early)}

    def _label_gradients(self, step: int, prediction: SyntheticGradient) -> Gradients:
        """What the predictor can learn without its target."""
        no_error = torch.zeros((), device=self.part.device)
        loss = prediction.predictor_loss(no_error, prediction.weight * prediction.prediction.terms)
        return self.part.gradients(step, [loss], retain_graph=True)[0]

    def differentiate(
        self, step: int, estimate: tuple[Tape, SyntheticGradient, list[Gradients]], gradient: Gradients
    ) -> Result:
        tape, prediction, early = estimate
        # First, since a user's hook may change the gradient in place.
        fitted = self.predictor_backward(step, prediction, gradient)
        found = self.stage.backward(step, tape, gradient)
        late = [found.parameters, fitted["predictor_grads"]]
        residual = [_added(true, used, -1) for true, used in zip(late, early, strict=True)]
        return merged(fitted, {"residual": residual, "gradient": found.inputs})

    def correct(self, step: int, residual: list[Gradients]) -> Result:
        for part, held, missed in zip(self.stage.parts, self.held, residual, strict=True):
            part.learner.apply(_added(held, missed, 1))
        return {}


def _copied(gradient: Tensor | None, target: Tensor | None) -> Tensor | None:
    """Into the same memory at each step, so that a graph can replay it."""
    if gradient is None or gradient.is_sparse:
        return gradient
    return gradient.clone() if target is None or target.is_sparse else target.copy_(gradient)


def _added(first: Gradients, second: Gradients, factor: float) -> Gradients:
    return [
        one if other is None else factor * other if one is None else torch.add(one, other, alpha=factor)
        for one, other in zip(first, second, strict=True)
    ]

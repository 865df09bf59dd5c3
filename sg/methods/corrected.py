"""Corrected synthetic gradients: update at once from the SG, and add what it missed when that is known."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sg.errors import UsageError
from sg.methods import residuals
from sg.methods.base import Gradients, Result, Worker, forward_op, to_previous
from sg.methods.dni import DNIWorker, Predicting
from sg.predictors import Critic
from sg.predictors.rule import SyntheticGradient
from sg.stages.schedule import Op, Plan, PlanContext
from sg.stages.stage import Stage, Tape


@dataclass
class Corrected(Predicting):
    """A stage with n stages after it gets a batch's true gradient τ = n x delay steps late.

    Its optimiser is given `SG(t) + residual(t - τ)`. The residual is the true gradient less the SG that was
    used, and all are gradients of the stage's parameters.

    `learn_scale` multiplies the SG by the factor that leaves the smallest residual. Where τ is above 1,
    `damping` multiplies the residual by the share of it that is measured to last for τ steps; without it, the
    signals sum to the true gradients. Only one batch in `every` has a true gradient, and its residual counts
    for all of them. Predictors are fitted to the true gradient; a critic only with `fit_critic`, since it has
    its own loss.
    """

    learn_scale: bool = True
    damping: bool = True
    every: int = 1
    fit_critic: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.every, int) or self.every < 1:
            raise UsageError(f"every must be a whole number of batches, at least 1, not {self.every}.")

    def make_worker(self, stage: Stage, cuts: Sequence[str]) -> Worker:
        return CorrectedWorker(stage, self, cuts)

    def plan(self, context: PlanContext) -> Plan:
        def has_true_gradient(batch: int) -> bool:
            return batch >= 0 and batch % self.every == 0

        last, corrects = context.stages - 1, has_true_gradient(context.batch)
        forward, backward = [], list[Op]()
        for stage in range(last):
            lag = (last - stage) * context.delay
            kept = [("estimate", stage)] if corrects else []
            args = corrects, has_true_gradient(context.batch - lag)
            forward.append(forward_op(context, stage, "train_ahead", *kept, args=args))
            writes = ("residual", stage), *to_previous(stage, "gradient")
            backward[:0] = (
                Op(stage, "differentiate", ("estimate", "gradient"), writes, slack=lag),
                Op(stage, "correct", ("residual",), lag=lag, args=(lag,), current_rate=True),
            )
        if not corrects:
            return (*forward, forward_op(context, last, "train"))
        return (*forward, forward_op(context, last, "train", *to_previous(last, "gradient")), *backward)


class Estimate(NamedTuple):
    """What a stage and its predictor made of a batch before its true gradient came."""

    tape: Tape
    prediction: SyntheticGradient
    synthetic: Gradients
    scale: Tensor
    predictor_grads: Gradients


class CorrectedWorker(DNIWorker):
    """Goes backward twice through a forward pass: from the SG, and later from the true gradient."""

    def __init__(self, stage: Stage, method: Corrected, cuts: Sequence[str]) -> None:
        super().__init__(stage, method, cuts)
        if stage.is_last:
            return
        self.learn_scale, self.damping, self.every = method.learn_scale, method.damping, method.every
        self.fits = method.fit_critic or not all(
            isinstance(each, Critic) and each.label_weight for each in self.predictor.members
        )
        self.held: list[list[Tensor | None]] = [
            [None] * len(part.learner.parameters) for part in (stage.part, self.part)
        ]
        """The gradients of the stage and the predictor, from `train_ahead` to `correct` in the same tick."""

    def train_ahead(self, step: int, keep: bool, residual_is_due: bool, **message: Any) -> Result:
        result = self.forward(step, stash=keep, **message)
        tape, keep_prediction = result["tape"], keep and self.fits
        prediction = self.predict_for(step, tape, stash=keep_prediction)
        # The stage before gets only the true gradient.
        found = self.stage.backward(
            step, tape._replace(inputs=[]), None, prediction.inject, retain_graph=keep
        )
        if "scale" not in self.memory:
            self.memory["scale"] = residuals.scale_state(self._flattened(found.parameters))
        scale = self.memory["scale"]["scale"].clone()
        update = residuals.scaled(found.parameters, scale)
        no_error = torch.zeros((), device=self.part.device)
        own_loss = prediction.predictor_loss(no_error, prediction.weight * prediction.prediction.terms)
        predictor_grads, _ = self.part.gradients(step, [own_loss], retain_graph=keep_prediction)
        if residual_is_due:
            for held, gradients in zip(self.held, (update, predictor_grads), strict=True):
                held[:] = map(_copied, gradients, held)
        else:
            self.stage.part.learner.apply(update)
            self.predictor_step(step, predictor_grads)
        return {**result, "estimate": Estimate(tape, prediction, found.parameters, scale, predictor_grads)}

    def differentiate(self, step: int, estimate: Estimate, gradient: Gradients) -> Result:
        missed: Gradients = [None] * len(estimate.predictor_grads)
        observations: Sequence[Any] = []
        # First, since a user's hook may change the gradient in place.
        if self.fits:
            fitted = self.predictor_backward(step, estimate.prediction, gradient)
            gradients, observations = (
                fitted["predictor_grads"][: len(missed)],
                fitted["predictor_grads"][len(missed) :],
            )
            missed = residuals.added(gradients, estimate.predictor_grads, -1)
            metrics = fitted.get("metrics", {})
        else:
            metrics = self.agreement(estimate.prediction, gradient)
        found = self.stage.backward(step, estimate.tape, gradient)
        synthetic, true = self._flattened(estimate.synthetic), self._flattened(found.parameters)
        residual = {
            "stage": residuals.added(
                found.parameters, residuals.scaled(estimate.synthetic, estimate.scale), -1
            ),
            "predictor": missed,
            "observations": observations,
            "products": torch.stack([synthetic @ true, synthetic @ synthetic]),
        }
        metrics[f"cut/{self.stage.cut}/sg_scale"] = estimate.scale
        return {"residual": residual, "gradient": found.inputs, "metrics": metrics}

    def correct(self, step: int, lag: int, residual: dict[str, Any]) -> Result:
        weight: Tensor | float = self.every
        metrics = {}
        if self.damping and lag > 1:
            vector = self._flattened(residual["stage"])
            if "persistence" not in self.memory:
                self.memory["persistence"] = residuals.persistence_state(vector, -(-lag // self.every))
            share = residuals.persistence(self.memory["persistence"], vector)
            weight, metrics = weight * share, {f"cut/{self.stage.cut}/residual_share": share}
        if self.learn_scale:
            residuals.fit_scale(self.memory["scale"], residual["products"])
        update, predictor_grads = self.held
        self.stage.part.learner.apply(residuals.added(update, residuals.scaled(residual["stage"], weight)))
        self.predictor_step(
            step, [*residuals.added(predictor_grads, residual["predictor"]), *residual["observations"]]
        )
        return {"metrics": metrics}

    def _flattened(self, gradients: Gradients) -> Tensor:
        return residuals.flattened(gradients, self.stage.part.learner.parameters, self.stage.part.device)


def _copied(gradient: Tensor | None, target: Tensor | None) -> Tensor | None:
    """Into the same memory at each step, so that a graph can replay it."""
    if gradient is None or gradient.is_sparse:
        return gradient
    return gradient.clone() if target is None or target.is_sparse else target.copy_(gradient)

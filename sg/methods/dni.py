"""Decoupled neural interfaces (Jaderberg et al. 2017), with BP(λ) and a warm-up."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial, reduce
from typing import Any

import torch
from torch import Tensor

from sg import torch_internals
from sg.errors import UsageError
from sg.injection.injector import Hook
from sg.losses import labelled_share
from sg.methods.base import Gradients, Method, Result, Worker, locked_plan, merged, to_previous
from sg.methods.heads import HeadWorker
from sg.methods.replay import checked_buffer, is_active, training_ops
from sg.partition.crossings import ancestors
from sg.predictors.choice import PredictorSpec, factory_for
from sg.predictors.cut_predictor import CutPredictor, Prediction
from sg.predictors.monitor import metric_names
from sg.predictors.rule import SyntheticGradient, checked_mix
from sg.predictors.side_inputs import SideInputs
from sg.stages.schedule import Op, Plan, PlanContext
from sg.stages.stage import Stage, Tape
from sg.trees import detached, tensors_in


@dataclass
class Predicting(Method):
    """A method with a predictor at each cut."""

    predictor: PredictorSpec = "auto"
    predictor_lr_factor: float = 1.0
    refresh: int = field(default=1, kw_only=True)

    has_heads = True

    def __post_init__(self) -> None:
        if self.refresh < 1:
            raise UsageError(f"refresh must be at least 1, not {self.refresh}.")
        if not self.predictor_lr_factor >= 0:
            raise UsageError(f"predictor_lr_factor must be 0 or more, not {self.predictor_lr_factor}.")

    def workers(self, stages: Sequence[Stage], example: tuple[Any, Any]) -> list[Worker]:
        cuts = [str(stage.cut) for stage in stages[:-1]]
        return [self.make_worker(stage, cuts) for stage in stages]

    def make_worker(self, stage: Stage, cuts: Sequence[str]) -> Worker:
        return DNIWorker(stage, self, cuts)


@dataclass
class DNI(Predicting):
    """Each stage updates at once from its predictor, which learns from the next stage's gradient.

    `backprop_mix` is the share of that gradient in the update; above 0, stages wait for it. The mix is 1 for
    `warmup_steps`, and then falls linearly to `backprop_mix` over `handover_steps`. When stages run freely,
    each replays its last `buffer` inputs while it has no new one.
    """

    backprop_mix: float = 0.0
    warmup_steps: int = 0
    handover_steps: int = 0
    buffer: int = 8

    def __post_init__(self) -> None:
        super().__post_init__()
        checked_mix(self.backprop_mix)
        checked_buffer(self.buffer)
        if min(self.warmup_steps, self.handover_steps) < 0:
            raise UsageError("warmup_steps and handover_steps cannot be negative.")
        self.runs_freely = self.mix_at(0) == 0

    def mix_at(self, step: int) -> float:
        handed_over = min(1.0, max(0.0, (step + 1 - self.warmup_steps) / (self.handover_steps + 1)))
        return self.backprop_mix if handed_over == 1 else 1 - handed_over * (1 - self.backprop_mix)

    def make_worker(self, stage: Stage, cuts: Sequence[str]) -> Worker:
        return DNIWorker(stage, self, cuts, self.buffer)

    def plan(self, context: PlanContext) -> Plan:
        if mix := self.mix_at(context.batch):
            return locked_plan(context, "mixed_backward", (mix,))
        return unlocked_plan(context._replace(batch=0))


@lru_cache(maxsize=256)
def unlocked_plan(context: PlanContext, feedback: tuple[str, ...] = ("gradient",)) -> Plan:
    """Each stage trains, and sends the `feedback` kinds back for the predictor before it to learn from."""

    def gets_target(stage: int) -> bool:
        return 0 <= stage < context.stages - 1 and is_active(context, stage) and is_active(context, stage + 1)

    ops = []
    for stage in range(context.stages):
        back = to_previous(stage, *feedback) if gets_target(stage - 1) else ()
        ops += training_ops(context, stage, *back, *([("prediction", stage)] if gets_target(stage) else []))
        if back:
            reads, writes = ("prediction", *feedback), to_previous(stage, "predictor_grads")
            ops.append(Op(stage - 1, "predictor_backward", reads, writes, slack=context.delay))
            ops.append(Op(stage - 1, "predictor_step", ("predictor_grads",), lag=context.delay))
    return tuple(ops)


def _ranked_after(loss: Tensor, prediction: Prediction) -> Tensor:
    """Autograd adds gradients up in the order of its nodes' numbers, which each thread counts for itself."""
    if loss.grad_fn is not None:
        for node in ancestors(loss.grad_fn, stop=[each.grad_fn for each in tensors_in(prediction)]):
            if not hasattr(node, "variable"):
                torch_internals.raise_priority(node)
    return loss


class DNIWorker(HeadWorker):
    """A stage with a predictor, which feeds its injector."""

    def __init__(self, stage: Stage, method: Predicting, cuts: Sequence[str], buffer: int = 1) -> None:
        super().__init__(stage, buffer)
        if stage.cut is not None:
            torch_internals.NODE_PRIORITY.require()
            factory = factory_for(method.predictor, stage.cut, cuts)
            self.predictor = CutPredictor(stage.sites, factory, stage.part.settings.seed)
            own = {name: self.predictor.own(name)[0] for name in ("optimizer", "lr_schedule")}
            self.part = stage.add("predictor", self.predictor, method.predictor_lr_factor, **own)
            self.hold_copies(self.predictor)
            self.estimate = self.synthetic

    def predict_for(self, step: int, tape: Tape, stash: bool = False) -> SyntheticGradient:
        inputs = self.stage.side_inputs(tape.value)
        return self.predict(step, detached(tape.outputs), tape.labels, stash, inputs=inputs)

    def predict(
        self,
        step: int,
        activations: Sequence[Tensor],
        labels: Any,
        stash: bool = False,
        *,
        inputs: SideInputs,
    ) -> SyntheticGradient:
        loss = self.loss_on(labels, inputs)
        prediction = self.part.call(step, self.predictor, activations, labels, inputs, loss, stash=stash)
        synthetic = SyntheticGradient.for_loss(prediction, self.stage.scale(labels))
        if loss is None and self.stage.sites[0].num_classes:
            return synthetic._replace(
                weight=synthetic.weight / labelled_share(labels, prediction.gradients[0].dtype)
            )
        return synthetic

    def backward(self, step: int, tape: Tape, gradient: Gradients | None = None) -> Result:
        """Given no gradient, the stage uses its predictor's."""
        if self.stage.is_last:
            return super().backward(step, tape)
        if gradient is not None:
            return self.backward_from(step, tape, None, gradient)
        prediction = self.predict_for(step, tape, stash=True)
        return {**self.backward_from(step, tape, prediction.inject), "prediction": prediction}

    def backward_from(
        self, step: int, tape: Tape, source: Hook | None, gradient: Gradients | None = None
    ) -> Result:
        """Update the stage from what the backward pre-hook `source` makes of `gradient`."""
        found = self.stage.backward(step, tape, gradient, source)
        # Reported at once, so that a non-finite gradient is caught on the step that used it.
        norms = [torch.linalg.vector_norm(each) for each in found.injected if each is not None]
        size = reduce(torch.hypot, norms) if norms else torch.zeros((), device=self.stage.part.device)
        self.stage.part.learner.apply(found.parameters)
        return {"gradient": found.inputs, "metrics": {f"cut/{self.stage.cut}/sg_norm": size}}

    def mixed_backward(self, step: int, mix: float, tape: Tape, gradient: Gradients) -> Result:
        """BP(λ): update from the mixture, and pass it down."""
        prediction = self.predict_for(step, tape)
        # First, since a user's hook may change the gradient in place.
        fitted = self.fit_predictor(step, prediction, gradient)
        source = partial(prediction.mix, backprop_mix=mix)
        return merged(self.backward_from(step, tape, source, gradient), fitted)

    def predictor_backward(
        self, step: int, prediction: SyntheticGradient, gradient: Gradients, **feedback: Any
    ) -> Result:
        """The predictor's gradients, at the weights that made the prediction."""
        if all(each is None for each in gradient):
            return {"predictor_grads": [None] * len(self.part.learner.parameters)}
        error = self.error(prediction, gradient, **feedback)
        loss = prediction.predictor_loss(error, prediction.weight * prediction.prediction.terms)
        grads, _ = self.part.gradients(step, [_ranked_after(loss, prediction.prediction)])
        metrics = self.agreement(prediction, gradient)
        metrics[f"cut/{self.stage.cut}/predictor_loss"] = error.detach()
        return {"predictor_grads": [*grads, *prediction.observations(gradient)], "metrics": metrics}

    def agreement(self, prediction: SyntheticGradient, gradient: Gradients) -> dict[str, Tensor]:
        if all(each is None for each in gradient):
            return {}
        return dict(zip(metric_names(str(self.stage.cut)), prediction.agreement(gradient), strict=True))

    def error(self, prediction: SyntheticGradient, gradient: Gradients, **feedback: Tensor) -> Tensor:
        return prediction.error(gradient)

    def predictor_step(self, step: int, predictor_grads: Sequence[Any]) -> Result:
        """After the gradients come the observations, for a predictor that keeps state."""
        count = len(self.part.learner.parameters)
        self.part.learner.apply(predictor_grads[:count])
        if predictor_grads[count:]:
            self.predictor.update(predictor_grads[count:])
        return {}

    def fit_predictor(self, step: int, prediction: SyntheticGradient, gradient: Gradients) -> Result:
        """The predictor's backward pass and its step."""
        result = self.predictor_backward(step, prediction, gradient)
        return merged(result, self.predictor_step(step, result["predictor_grads"]))

    def train_predictor(self, step: int, predictor_input: tuple[Any, ...], gradient: Gradients) -> Result:
        """A fresh forward pass of the predictor on (activations, labels, side inputs), and its update."""
        activations, labels = predictor_input[:2]
        inputs = predictor_input[2] if predictor_input[2:] else {}
        return self.fit_predictor(
            step, self.predict(step, detached(activations), labels, inputs=inputs), gradient
        )

    def synthetic(self, activations: Sequence[Tensor], labels: Any, inputs: SideInputs) -> list[Tensor]:
        with torch.no_grad():
            return self.predict(0, activations, labels, inputs=inputs).gradients

"""Decoupled neural interfaces (Jaderberg et al. 2017), with BP(λ) and a warm-up."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sg import torch_internals
from sg.errors import UsageError
from sg.losses import labelled_share
from sg.methods.base import Gradients, Method, Result, Worker, locked_plan, merged, to_previous
from sg.methods.replay import ReplayingWorker, checked_buffer, training_ops, works
from sg.partition.crossings import ancestors
from sg.predictors.choice import PredictorSpec, factory_for
from sg.predictors.cut_predictor import CutPredictor, Prediction, checked_mix, mixed
from sg.stages.schedule import Op, Plan, PlanContext
from sg.stages.stage import Stage, Tape
from sg.trees import detached, tensors_in


@dataclass
class Predicting(Method):
    """A method with a predictor at each cut."""

    predictor: PredictorSpec = "auto"
    predictor_lr_factor: float = 1.0

    def __post_init__(self) -> None:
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
            return locked_plan(context, "blend", (mix,))
        return unlocked_plan(context._replace(batch=0), ("gradient",))


@lru_cache(maxsize=256)
def unlocked_plan(context: PlanContext, feedback: tuple[str, ...]) -> Plan:
    """Each stage trains, and sends the `feedback` kinds back for the predictor before it to learn from."""

    def answered(stage: int) -> bool:
        return 0 <= stage < context.stages - 1 and works(context, stage) and works(context, stage + 1)

    ops = []
    for stage in range(context.stages):
        back = to_previous(stage, *feedback) if answered(stage - 1) else ()
        ops += training_ops(context, stage, *back, *([("guess", stage)] if answered(stage) else []))
        if back:
            ops.append(
                Op(stage - 1, "grade", ("guess", *feedback), (("lesson", stage - 1),), slack=context.delay)
            )
            ops.append(Op(stage - 1, "learn", ("lesson",), lag=context.delay))
    return tuple(ops)


class Guess(NamedTuple):
    """A prediction with its graph, kept so that learning from it needs no second forward pass."""

    prediction: Prediction
    weight: Tensor | float
    """One sample's share of the loss."""

    @property
    def synthetic(self) -> list[Tensor]:
        return [gradient.detach() * self.weight for gradient in self.prediction.gradients]


def _ranked_after(loss: Tensor, prediction: Prediction) -> Tensor:
    """Autograd adds gradients up in the order of its nodes' numbers, which each thread counts for itself."""
    if loss.grad_fn is not None:
        for node in ancestors(loss.grad_fn, stop=[each.grad_fn for each in tensors_in(prediction)]):
            if not hasattr(node, "variable"):
                torch_internals.raise_priority(node)
    return loss


class DNIWorker(ReplayingWorker):
    def __init__(self, stage: Stage, method: Predicting, cuts: Sequence[str], buffer: int = 1) -> None:
        super().__init__(stage, buffer)
        if stage.cut is not None:
            torch_internals.NODE_PRIORITY.require()
            factory = factory_for(method.predictor, stage.cut, cuts)
            self.predictor = CutPredictor(stage.sites, factory, stage.part.settings.seed)
            self.part = stage.add("predictor", self.predictor, method.predictor_lr_factor)
            self.estimate = self.synthetic

    def guess(self, step: int, activations: Sequence[Tensor], labels: Any, stash: bool = False) -> Guess:
        prediction = self.part.call(step, self.predictor, activations, labels, stash=stash)
        weight = self.stage.scale(labels) / self.predictor.terms(activations)
        return Guess(prediction, weight / labelled_share(labels) if self.stage.sites[0].per_token else weight)

    def backward(self, step: int, tape: Tape, gradient: Gradients | None = None) -> Result:
        """Given no gradient, the stage uses its predictor's."""
        if self.stage.is_last:
            return super().backward(step, tape)
        if gradient is None:
            guess = self.guess(step, detached(tape.outputs), tape.labels, stash=True)
            return {**self.backward(step, tape, guess.synthetic), "guess": guess}
        # Reported at once, so that a non-finite gradient is caught on the step that used it.
        norms = [torch.linalg.vector_norm(each) for each in gradient if each is not None]
        size = reduce(torch.hypot, norms) if norms else torch.zeros(())
        return {
            **super().backward(step, tape, gradient),
            "metrics": {f"cut/{self.stage.cut}/sg_norm": size},
        }

    def grade(self, step: int, guess: Guess, gradient: Gradients, **feedback: Any) -> Result:
        """The predictor's gradient, at the weights that made the guess."""
        if all(each is None for each in gradient):
            return {"lesson": [None] * len(self.part.learner.parameters)}
        error = self.error(guess, gradient, **feedback)
        loss = self.predictor.with_label_loss(error, guess.prediction)
        scale = guess.weight * self.predictor.terms(guess.prediction.gradients)
        lesson, _ = self.part.gradients(step, [_ranked_after(loss * scale, guess.prediction)])
        return {"lesson": lesson, "metrics": {f"cut/{self.stage.cut}/predictor_loss": error.detach()}}

    def error(self, guess: Guess, gradient: Gradients, **feedback: Tensor) -> Tensor:
        return self.predictor.error(guess.prediction, gradient, guess.weight)

    def learn(self, step: int, lesson: Gradients) -> Result:
        self.part.learner.apply(lesson)
        return {}

    def learn_now(self, step: int, guess: Guess, gradient: Gradients) -> Result:
        graded = self.grade(step, guess, gradient)
        return merged(graded, self.learn(step, graded["lesson"]))

    def relearn(self, step: int, seen: tuple[Sequence[Tensor], Any], gradient: Gradients) -> Result:
        """Learn with a fresh forward pass, where no guess was made for these activations."""
        return self.learn_now(step, self.guess(step, detached(seen[0]), seen[1]), gradient)

    def blend(self, step: int, mix: float, tape: Tape, gradient: Gradients) -> Result:
        """BP(λ): update from the mixture, and pass it down."""
        guess = self.guess(step, detached(tape.outputs), tape.labels)
        pairs = zip(guess.synthetic, gradient, strict=True)
        mixture = [None if true is None else mixed(ours, true, mix) for ours, true in pairs]
        return merged(self.backward(step, tape, mixture), self.learn_now(step, guess, gradient))

    def synthetic(self, activations: Sequence[Tensor], labels: Any, step: int = 0) -> list[Tensor]:
        with torch.no_grad():
            return self.guess(step, activations, labels).synthetic

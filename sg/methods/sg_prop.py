"""SG+prop (Czarnecki et al. 2017, Understanding Synthetic Gradients)."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from sg.errors import UsageError
from sg.methods.base import Gradients, Result, Worker, locked_plan, merged
from sg.methods.dni import DNIWorker, Predicting
from sg.stages.schedule import Plan, PlanContext
from sg.stages.stage import Stage, Tape


@dataclass
class SGProp(Predicting):
    """A stage descends its synthetic gradient plus `alpha` times the gradient of the predictor's own error.

    So it also learns to be predictable. The error needs the next stage's gradient, so stages wait for it.
    """

    alpha: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.alpha >= 0:
            raise UsageError(f"alpha must be 0 or more, not {self.alpha}.")

    def make_worker(self, stage: Stage, cuts: Sequence[str]) -> Worker:
        return SGPropWorker(stage, self, cuts)

    def plan(self, context: PlanContext) -> Plan:
        return locked_plan(context, "propagate", (self.alpha,))


class SGPropWorker(DNIWorker):
    def propagate(self, step: int, alpha: float, tape: Tape, gradient: Gradients) -> Result:
        leaves = [output.detach().requires_grad_() for output in tape.outputs]
        inputs = self.stage.side_inputs(tape.value)
        prediction = self.predict(step, leaves, tape.labels, inputs=inputs)
        error = self.error(prediction, gradient) * (prediction.weight * prediction.prediction.terms)
        _, error_grads = self.part.gradients(step, [error], inputs=leaves)

        def source(injector: nn.Module, grad_output: Gradients) -> tuple[Tensor, ...]:
            pairs = zip(prediction.gradients, error_grads, strict=True)
            return tuple(synthetic if grad is None else synthetic + alpha * grad for synthetic, grad in pairs)

        result = self.backward_from(step, tape, source)
        return merged(result, self.train_predictor(step, (leaves, tape.labels, inputs), gradient))

"""Critic and Sobolev training of the predictor (Czarnecki et al. 2017, Sobolev Training)."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sg.errors import UsageError
from sg.losses import default_loss, main_output
from sg.methods.base import Gradients, Method, Result, Worker
from sg.methods.dni import DNIWorker, Predicting, unlocked_plan
from sg.predictors import Critic
from sg.predictors.critic import sample_losses
from sg.predictors.rule import SyntheticGradient
from sg.stages.schedule import Plan, PlanContext
from sg.stages.stage import Stage, Tape


@dataclass
class Sobolev(Method):
    """A critic is fitted, in L1, to the next stage's loss for each sample and to that loss's gradient.

    With `gradient_weight=0` it is fitted to the loss alone, which is the paper's plain critic.
    """

    gradient_weight: float = 1.0
    value_weight: float = 1.0
    hidden: int = 128
    grid: int = 4
    predictor_lr_factor: float = 1.0

    def workers(self, stages: Sequence[Stage], example: tuple[Any, Any]) -> list[Worker]:
        if stages[-1].loss is not default_loss:
            raise UsageError(
                "Fitting a critic's value needs each sample's loss, so it needs the default loss."
            )
        if min(self.gradient_weight, self.value_weight) < 0 or not self.gradient_weight + self.value_weight:
            raise UsageError("gradient_weight and value_weight cannot be negative, and one must be positive.")
        critic = partial(Critic, hidden=self.hidden, label_weight=0.0, grid=self.grid, share_readout=False)
        settings = Predicting(critic, self.predictor_lr_factor)
        return [SobolevWorker(stage, settings, self) for stage in stages]

    def plan(self, context: PlanContext) -> Plan:
        return unlocked_plan(context._replace(batch=0), ("gradient", "value"))


class SobolevWorker(DNIWorker):
    def __init__(self, stage: Stage, settings: Predicting, method: Sobolev) -> None:
        super().__init__(stage, settings, ())
        self.method = method

    def backward(self, step: int, tape: Tape, gradient: Gradients | None = None) -> Result:
        result = super().backward(step, tape, gradient)
        if self.stage.is_last:
            output = main_output(tape.value).detach()
            result["value"] = sample_losses(output, tape.labels, tape.labels.is_floating_point())
        elif gradient is None:
            result["value"] = _value(result["prediction"]).detach()
        return result

    def error(self, prediction: SyntheticGradient, gradient: Gradients, **feedback: Tensor) -> Tensor:
        error = self.method.value_weight * (_value(prediction) - feedback["value"]).abs().mean()
        for predicted, target in zip(prediction.prediction.gradients, gradient, strict=True):
            if self.method.gradient_weight and target is not None:
                distance = (predicted - target / prediction.weight).abs().sum() / len(feedback["value"])
                error = error + self.method.gradient_weight * distance
        return error


def _value(prediction: SyntheticGradient) -> Tensor:
    return torch.stack([losses for losses in prediction.prediction.losses if losses is not None]).mean(0)

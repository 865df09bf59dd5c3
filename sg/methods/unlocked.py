"""Complete unlock (Jaderberg et al. 2017): synthetic inputs as well as synthetic gradients."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sg.errors import UsageError
from sg.methods.base import Result, Worker, merged, to_previous
from sg.methods.sparse import Sparse, SparseWorker
from sg.partition.chain import ChainSubmodel
from sg.partition.probe import untouched
from sg.randomness import seeded
from sg.stages.schedule import BATCH, Op, Plan, PlanContext
from sg.stages.stage import Stage
from sg.trees import detached


@dataclass
class Unlocked(Sparse):
    """Each stage predicts its own input from the data, so it waits for neither direction.

    With probability `p` a stage runs forward and backward. Its output is then the target of the next stage's
    input model, and the gradient at its input that of the predictor before it.
    Evaluation uses the real chain.
    """

    p: float = 1.0
    input_hidden: int = 256
    input_depth: int = 1

    def workers(self, stages: Sequence[Stage], example: tuple[Any, Any]) -> list[Worker]:
        value = data = example[0]
        if self.input_hidden < 1 or not 0 <= self.input_depth <= 64:
            raise UsageError("An input model needs input_hidden >= 1 and an input_depth of 0 to 64.")
        for stage, after in pairwise(stages):
            if not isinstance(stage.submodel, ChainSubmodel):
                raise UsageError("Synthetic inputs need a Sequential or a list of stages, without hooks.")
            with untouched(stage.module, training=True), torch.no_grad():
                value = stage.submodel.call(value.clone() if isinstance(value, Tensor) else value)
            if not (isinstance(value, Tensor) and isinstance(data, Tensor) and data.is_floating_point()):
                raise UsageError("Synthetic inputs need floating-point data, and one tensor at each cut.")
            with seeded(stage.part.settings.seed, "input model", stage.cut):
                after.add("input model", self._input_model(data, value), self.predictor_lr_factor)
        return super().workers(stages, example)

    def _input_model(self, data: Tensor, activation: Tensor) -> nn.Module:
        layers: list[nn.Module] = [nn.Flatten()]
        width = math.prod(data.shape[1:])
        for _ in range(self.input_depth):
            layers += [nn.Linear(width, self.input_hidden), nn.LayerNorm(self.input_hidden), nn.ReLU()]
            width = self.input_hidden
        shape = tuple(activation.shape[1:])
        return nn.Sequential(*layers, nn.Linear(width, math.prod(shape)), nn.Unflatten(1, shape))

    def make_worker(self, stage: Stage, cuts: Sequence[str]) -> Worker:
        return UnlockedWorker(stage, self, cuts)

    def plan(self, context: PlanContext) -> Plan:
        ops = []
        for stage in self.updating(context):
            onward = (("input_target", stage + 1),) if stage + 1 < context.stages else ()
            ops.append(
                Op(
                    stage,
                    "train_on_synthetic_input",
                    (BATCH,),
                    (*onward, *to_previous(stage, "predictor_input", "gradient")),
                )
            )
            if onward:
                ops.append(Op(stage + 1, "train_input_model", ("input_target",), lag=context.delay))
            if stage:
                ops.append(
                    Op(stage - 1, "train_predictor", ("predictor_input", "gradient"), lag=context.delay)
                )
        return tuple(ops)


class UnlockedWorker(SparseWorker):
    def train_on_synthetic_input(self, step: int, batch: tuple[Tensor, Any]) -> Result:
        value, labels = batch
        if self.stage.index:
            with torch.no_grad():
                value = self._synthetic_input(step, value)
        result = self.forward(step, activation=(value, labels))
        result = merged(result, self.synthetic_backward(step, result["tape"]))
        return {
            **result,
            "input_target": (batch[0], detached(result["tape"].value)),
            "predictor_input": ([value], labels),
        }

    def train_input_model(self, step: int, input_target: tuple[Tensor, Tensor]) -> Result:
        data, target = input_target
        part = self.stage.helpers["input model"]
        predicted = self._synthetic_input(step, data)
        error = F.mse_loss(predicted, target.to(predicted.dtype))
        part.learner.apply(part.gradients(step, [error])[0])
        return {"metrics": {f"stage/{self.stage.index}/input_loss": error.detach()}}

    def _synthetic_input(self, step: int, data: Tensor) -> Tensor:
        part = self.stage.helpers["input model"]
        return part.call(step, part.module, data)

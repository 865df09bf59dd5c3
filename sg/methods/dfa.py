"""Direct feedback alignment (Nøkland 2016)."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from einops import rearrange, reduce
from torch import Tensor, nn

from sg.errors import UsageError
from sg.losses import main_output
from sg.methods.base import Method, Result, Worker, forward_op
from sg.predictors import Site
from sg.randomness import seeded
from sg.stages.schedule import Op, Plan, PlanContext
from sg.stages.stage import Stage, Tape


class DFA(Method):
    """Each stage's gradient is the error at the output times a fixed random matrix of its own.

    Stages wait for the loss but not for each other, so the backward passes run side by side.
    """

    def workers(self, stages: Sequence[Stage], example: tuple[Any, Any]) -> list[Worker]:
        return [DFAWorker(stage) for stage in stages]

    def plan(self, context: PlanContext) -> Plan:
        early = range(context.stages - 1)
        return (
            *(forward_op(context, stage, "forward", ("tape", stage)) for stage in early),
            forward_op(context, len(early), "broadcast", *(("error", stage) for stage in early)),
            *(Op(stage, "project", ("tape", "error")) for stage in early),
        )


class _Feedback(nn.Module):
    """One column for each entry of a vector or map; for sequences, whose length varies, for each feature."""

    matrix: Tensor

    def __init__(self, site: Site) -> None:
        super().__init__()
        outputs = site.regression_width or site.num_classes
        if outputs is None:
            raise UsageError(f"method=dfa needs class labels or regression targets at cut '{site.cut}'.")
        self.whole = site.is_map
        width = math.prod(site.shape[1:]) if self.whole else site.features
        self.register_buffer("matrix", torch.randn(outputs, width) / site.sample_size**0.5)

    def forward(self, error: Tensor, activation: Tensor) -> Tensor:
        if error.ndim > activation.ndim:
            error = reduce(error, "batch ... outputs -> batch outputs", "sum")
        gradient = (error if error.ndim > 1 else error.unsqueeze(1)).to(self.matrix.dtype) @ self.matrix
        if self.whole or gradient.numel() == activation.numel():
            return gradient.reshape(activation.shape)
        return rearrange(
            gradient, f"batch features -> batch {'1 ' * (activation.ndim - 2)}features"
        ).expand_as(activation)


class DFAWorker(Worker):
    def __init__(self, stage: Stage) -> None:
        super().__init__(stage)
        # With no weights to train, only its input gives the last stage a graph in which to find the error.
        self.sends_gradient = stage.is_last and not stage.part.learner.parameters
        with seeded(stage.part.settings.seed, "feedback", stage.cut):
            self.feedback = nn.ModuleList(_Feedback(site) for site in stage.sites)
        stage.add("feedback", self.feedback)

    def broadcast(self, step: int, **message: Any) -> Result:
        result = self.forward(step, **message)
        tape, part = result["tape"], self.stage.part
        update, (error,) = part.gradients(step, tape.outputs, inputs=[main_output(tape.value)])
        part.learner.apply(update)
        return {**result, "error": error}

    def project(self, step: int, tape: Tape, error: Tensor) -> Result:
        gradients = [
            feedback(error, output) for feedback, output in zip(self.feedback, tape.outputs, strict=True)
        ]
        return self.backward(step, tape, gradients)

"""A fast recurrent network that does not wait for a slow one's gradient (Jaderberg et al. 2017)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from einops import rearrange, repeat
from torch import Tensor, nn

from sg.errors import UsageError, unknown
from sg.methods.base import Gradients, Method, Result, Worker, forward_op, locked_plan
from sg.methods.recurrent import require_mean_loss
from sg.predictors import PredictorSpec, Site
from sg.predictors.choice import factory_for
from sg.predictors.cut_predictor import CutPredictor
from sg.predictors.rule import SyntheticGradient
from sg.stages.injection import inject
from sg.stages.schedule import Op, Plan, PlanContext
from sg.stages.stage import Stage
from sg.trees import detached

ARMS = ("locked", "no_feedback", "dni")


@dataclass
class TwoNetworks(Method):
    """For a model of two stages like `sg.models.TwoRates`. The slow one updates once a batch.

    `locked`: so does the fast one, by backprop through both. Otherwise it updates at each of its reports:
    with `no_feedback` from that report's loss, and with `dni` also from a synthetic gradient for its message.
    """

    arm: str = "dni"
    predictor: PredictorSpec = "auto"
    predictor_lr_factor: float = 1.0
    scale: float = 1.0

    def __post_init__(self) -> None:
        if self.arm not in ARMS:
            raise unknown("arm", self.arm, ARMS)
        if min(self.predictor_lr_factor, self.scale) < 0:
            raise UsageError("predictor_lr_factor and scale cannot be negative.")

    def workers(self, stages: Sequence[Stage], example: tuple[Any, Any]) -> list[Worker]:
        if len(stages) != 2 or not hasattr(stages[0].module, "tick"):
            raise UsageError("This method needs a model like model=two_rates, cut after its fast network.")
        fast, slow = stages
        require_mean_loss(stages, example)
        return [Worker(fast) if self.arm == "locked" else FastWorker(fast, self, example), Worker(slow)]

    def plan(self, context: PlanContext) -> Plan:
        if self.arm == "locked":
            return locked_plan(context)
        if self.arm == "no_feedback":
            return forward_op(context, 0, "train"), forward_op(context, 1, "train")
        return (
            forward_op(context, 0, "train", ("predictor_input", 0)),
            forward_op(context, 1, "train", ("gradient", 0)),
            Op(0, "train_predictor", ("predictor_input", "gradient"), lag=context.delay),
        )


class FastWorker(Worker):
    """The labels have a column for each fast report, and a last one for the slow report."""

    def __init__(self, stage: Stage, method: TwoNetworks, example: tuple[Any, Any]) -> None:
        super().__init__(stage)
        self.network: Any = stage.module
        self.scale, self.predictor = method.scale, None
        if method.arm == "dni":
            cut, (rows, _, width) = str(stage.cut), stage.sites[0].shape
            site = Site(cut, (rows, width), num_classes=stage.sites[0].num_classes)
            factory = factory_for(method.predictor, cut, [cut])
            self.predictor = CutPredictor([site], factory, stage.part.settings.seed)
            self.part = stage.add("predictor", self.predictor, method.predictor_lr_factor)

    def train(self, step: int, **message: Any) -> Result:
        inputs, labels = message["batch"]
        part, state, messages, reports = self.stage.part, None, [], []
        for tick, piece in enumerate(inputs.split(self.network.period, dim=1)):
            key = step << 32 | tick  # for the random numbers, which must differ between ticks
            sent, report, state = part.call(key, self.network.tick, piece, detached(state))
            part.learner.apply(self._gradients(key, sent, report, labels, tick))
            messages.append(sent.detach())
            reports.append(report.detach())
        stacked = torch.stack(messages, dim=1)
        activation = (stacked, torch.stack(reports, dim=1))
        return {"activation": (activation, labels), "predictor_input": (stacked, labels)}

    def _gradients(self, key: int, sent: Tensor, report: Tensor, labels: Tensor, tick: int) -> Gradients:
        """The injector sees one tick: the message's synthetic gradient, and the report's true one."""
        part, loss, true = self.stage.part, self.stage.loss(report, labels[:, tick]), None
        if report.requires_grad:
            (true,) = torch.autograd.grad(loss, report, torch.full_like(loss, 1 / labels.shape[1]))

        def source(injector: nn.Module, grad_output: Gradients) -> tuple[Tensor | None, ...] | None:
            if self.predictor is None:
                return None
            prediction = self.part.call(key, self.predictor, [sent.detach()], labels[:, -1])
            return *SyntheticGradient(prediction, self.scale * self._weight(labels)).gradients, grad_output[1]

        at_cut = [sent, report]
        outputs, gradients = inject(self.stage.injector, part, key, at_cut, at_cut, (None, true), source)
        return part.gradients(key, outputs, gradients)[0]

    def train_predictor(
        self, step: int, predictor_input: tuple[Tensor, Tensor], gradient: Gradients
    ) -> Result:
        """One step on all of a batch's messages, once the slow network's gradient has come."""
        assert self.predictor is not None
        stacked, labels = predictor_input
        messages, targets = (
            rearrange(each, "b tick width -> (b tick) width") for each in (stacked, gradient[0])
        )
        wanted = repeat(labels[:, -1], "b -> (b tick)", tick=stacked.shape[1])
        prediction = self.part.call(step, self.predictor, [messages], wanted)
        synthetic = SyntheticGradient(prediction, self._weight(labels))
        error = synthetic.error([targets])
        loss = synthetic.predictor_loss(error, self.stage.loss_scale)
        self.part.learner.apply(self.part.gradients(step, [loss])[0])
        return {"metrics": {f"cut/{self.stage.cut}/predictor_loss": error.detach()}}

    def _weight(self, labels: Tensor) -> float:
        return self.stage.loss_scale / labels.numel()

"""Greedy local losses (DGL, Belilovsky et al. 2020)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sg.errors import UsageError
from sg.losses import labelled_share
from sg.methods.base import Gradients, Method, Result, Worker
from sg.methods.heads import HeadWorker
from sg.methods.replay import checked_buffer, training_ops
from sg.predictors import Critic
from sg.predictors.cut_predictor import context_for
from sg.predictors.side_inputs import SideInputs
from sg.randomness import seeded
from sg.stages.schedule import Plan, PlanContext
from sg.stages.stage import Stage, Tape


@dataclass
class Local(Method):
    """Each stage descends the loss of a small head of its own. No gradient comes back from later stages.

    The heads are those of `sg.predictors.Critic`, which describes their options. A shared readout is sent
    every `refresh` steps. When stages run freely, each replays its last `buffer` inputs while it has no new
    one.
    """

    hidden: int = 128
    grid: int = 4
    share_readout: bool | None = None
    refresh: int = 50
    head_lr_factor: float = 1.0
    buffer: int = 8
    blocks: int = 0
    causal: bool | None = None
    side_inputs: Sequence[str] = ()

    runs_freely = has_heads = True

    def __post_init__(self) -> None:
        checked_buffer(self.buffer)
        if self.refresh < 1 or self.head_lr_factor < 0:
            raise UsageError("refresh must be at least 1, and head_lr_factor cannot be negative.")

    def workers(self, stages: Sequence[Stage], example: tuple[Any, Any]) -> list[Worker]:
        return [LocalWorker(stage, self) for stage in stages]

    def plan(self, context: PlanContext) -> Plan:
        return tuple(op for stage in range(context.stages) for op in training_ops(context, stage))


_HEAD_OPTIONS = ("hidden", "grid", "share_readout", "blocks", "causal", "side_inputs")


class LocalWorker(HeadWorker):
    """A tensor from which no head can make the output, such as a position bias, gets no gradient."""

    sends_gradient = False

    def __init__(self, stage: Stage, method: Local) -> None:
        super().__init__(stage, method.buffer)
        if stage.is_last:
            return
        self.headed = [index for index, site in enumerate(stage.sites) if site.has_head] or [0]
        options = {name: getattr(method, name) for name in _HEAD_OPTIONS}
        with seeded(stage.part.settings.seed, "predictor", stage.cut):
            self.heads = [Critic(stage.sites[index], **options) for index in self.headed]
        self.part = stage.add("heads", nn.ModuleList(self.heads), method.head_lr_factor)
        self.hold_copies(self.part.module)
        self.estimate = self.local_gradients

    def backward(self, step: int, tape: Tape, gradient: Gradients | None = None) -> Result:
        if self.stage.is_last:
            return super().backward(step, tape)
        inputs = self.stage.side_inputs(tape.value)
        loss, update, local = self._gradients(step, tape.outputs, tape.labels, inputs)
        self.part.learner.apply(update)
        super().backward(step, tape, local)
        return {"metrics": {f"cut/{self.stage.cut}/head_loss": loss}}

    def local_gradients(self, activations: Sequence[Tensor], labels: Any, inputs: SideInputs) -> list[Tensor]:
        pairs = zip(activations, self._gradients(0, activations, labels, inputs)[2], strict=True)
        return [
            torch.zeros_like(activation) if gradient is None else gradient for activation, gradient in pairs
        ]

    def _gradients(
        self, step: int, activations: Sequence[Tensor], labels: Any, inputs: SideInputs
    ) -> tuple[Tensor, Any, Any]:
        """The heads' loss, and its gradients for the heads and for the activations."""
        leaves = [activation.detach().requires_grad_() for activation in activations]
        with torch.enable_grad():
            loss = self.part.call(step, self._loss, leaves, labels, inputs)
            scaled = loss * self.stage.scale(labels)
            return loss.detach(), *self.part.gradients(step, [scaled], inputs=leaves)

    def _loss(self, activations: Sequence[Tensor], labels: Any, inputs: SideInputs) -> Tensor:
        loss, losses = self.loss_on(labels, inputs), []
        for head, index in zip(self.heads, self.headed, strict=True):
            site, activation = self.stage.sites[index], activations[index]
            context = context_for(site, activation, labels, inputs, loss)
            if site.outputs:
                losses.append(head.loss(activation, context))
            else:
                mean = head.losses(activation, site.aligned(labels, activation), context).mean()
                losses.append(mean / labelled_share(labels, torch.promote_types(mean.dtype, torch.float32)))
        return sum(losses[1:], losses[0])

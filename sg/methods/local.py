"""Greedy local losses (DGL, Belilovsky et al. 2020)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sg.errors import UsageError
from sg.losses import labelled_share
from sg.methods.base import Gradients, Method, Result, Worker
from sg.methods.replay import ReplayingWorker, checked_buffer, training_ops
from sg.predictors import Critic, Site
from sg.randomness import seeded
from sg.stages.schedule import Op, Plan, PlanContext
from sg.stages.stage import Stage, Tape


@dataclass
class Local(Method):
    """Each stage descends the loss of a small head of its own. No gradient comes back from later stages.

    With `share_readout`, the heads use a read-only copy of the model's output weights, sent every `refresh`
    steps. When stages run freely, each replays its last `buffer` inputs while it has no new one.
    """

    hidden: int = 128
    grid: int = 4
    share_readout: bool = False
    refresh: int = 50
    head_lr_factor: float = 1.0
    buffer: int = 8

    runs_freely = True

    def __post_init__(self) -> None:
        checked_buffer(self.buffer)
        if self.refresh < 1 or self.head_lr_factor < 0:
            raise UsageError("refresh must be at least 1, and head_lr_factor cannot be negative.")

    def workers(self, stages: Sequence[Stage], example: tuple[Any, Any]) -> list[Worker]:
        workers = [LocalWorker(stage, self) for stage in stages]
        if self.share_readout and len(stages) > 1:
            workers[-1].readout = _readout(stages)
        return list(workers)

    def plan(self, context: PlanContext) -> Plan:
        ops = [op for stage in range(context.stages) for op in training_ops(context, stage)]
        if self.share_readout and context.stages > 1 and context.batch % self.refresh == self.refresh - 1:
            early = range(context.stages - 1)
            ops.append(
                Op(context.stages - 1, "send_readout", writes=tuple(("readout", stage) for stage in early))
            )
            # Late by the pipeline's depth too, so that no stage waits for the copy.
            ops += [
                Op(stage, "load_readout", ("readout",), lag=context.delay * (len(early) - stage))
                for stage in early
            ]
        return tuple(ops)


def _readout(stages: Sequence[Stage]) -> Tensor:
    """The parameter itself, which stays current when it is moved or given new data."""
    found = stages[0].sites[0].readout
    for parameter in stages[-1].part.module.parameters():
        if found is not None and parameter.is_set_to(found):
            return parameter
    raise UsageError("share_readout needs the model's output layer in the last stage.")


class _SharedHead(Critic):
    readout: Tensor

    def __init__(self, site: Site, hidden: int, grid: int) -> None:
        if site.readout is None:
            raise UsageError("share_readout needs a model that ends in a linear layer over the classes.")
        super().__init__(replace(site, num_classes=site.readout.shape[1]), hidden, grid=grid)
        self.register_buffer("readout", site.readout.clone())
        self.final_norm = nn.LayerNorm(site.readout.shape[1])

    def output(self, activation: Tensor) -> Tensor:
        return F.linear(self.final_norm(super().output(activation)), self.readout)


class LocalWorker(ReplayingWorker):
    sends_gradient = False
    readout: Tensor | None = None

    def __init__(self, stage: Stage, method: Local) -> None:
        super().__init__(stage, method.buffer)
        if stage.is_last:
            return
        kind = _SharedHead if method.share_readout else Critic
        with seeded(stage.part.settings.seed, "predictor", stage.cut):
            self.heads: list[Any] = [
                kind(site, hidden=method.hidden, grid=method.grid) for site in stage.sites
            ]
        self.part = stage.add("heads", nn.ModuleList(self.heads), method.head_lr_factor)
        self.estimate = lambda activations, labels: self._gradients(0, activations, labels)[2]

    def backward(self, step: int, tape: Tape, gradient: Gradients | None = None) -> Result:
        if self.stage.is_last:
            return super().backward(step, tape)
        loss, update, local = self._gradients(step, tape.outputs, tape.labels)
        self.part.learner.apply(update)
        super().backward(step, tape, local)
        return {"metrics": {f"cut/{self.stage.cut}/head_loss": loss}}

    def send_readout(self, step: int) -> Result:
        assert self.readout is not None
        return {"readout": self.readout.detach().clone()}

    def load_readout(self, step: int, readout: Tensor) -> Result:
        for head in self.heads:
            head.readout.copy_(readout)
        return {}

    def _gradients(self, step: int, activations: Sequence[Tensor], labels: Any) -> tuple[Tensor, Any, Any]:
        """The heads' loss, and its gradients for the heads and for the activations."""
        leaves = [activation.detach().requires_grad_() for activation in activations]
        with torch.enable_grad():
            loss = self.part.call(step, self._loss, leaves, labels)
            scaled = loss * self.stage.scale(labels)
            return loss.detach(), *self.part.gradients(step, [scaled], inputs=leaves)

    def _loss(self, activations: Sequence[Tensor], labels: Any) -> Tensor:
        losses = [
            head.losses(activation, site.aligned(labels, activation)).mean()
            for head, site, activation in zip(self.heads, self.stage.sites, activations, strict=True)
        ]
        return sum(losses[1:], losses[0]) / labelled_share(labels)

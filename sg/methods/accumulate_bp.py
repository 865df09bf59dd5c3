"""Accumulate BP(λ) (Pemberton and Costa 2024): a recurrent SG that learns with no pass back in time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sg.errors import UsageError
from sg.methods import residuals
from sg.methods.base import Gradients, Method, Result, Worker, forward_op
from sg.methods.recurrent import labels_in_each_step, recurrent_model, require_mean_loss
from sg.predictors.regressor import zeroed
from sg.recurrent.layout import Layout, nested_like
from sg.stages.schedule import Plan, PlanContext
from sg.stages.stage import Stage
from sg.trees import tensors_in

MAX_TRACE_NUMBERS = 2**29


@dataclass
class AccumulateBP(Method):
    """Each time step learns from its own loss and from `scale` times a linear SG of the state after it.

    The SG is fitted to the λ-return of the later gradients, where λ is `trace_decay`, through eligibility
    traces that only go forward. `discount` shrinks a gradient by that factor for each step that it lies
    ahead. A batch holds whole episodes, and makes one update.
    """

    trace_decay: float = 1.0
    discount: float = 0.9
    scale: float = 0.1
    predictor_lr_factor: float = 1.0

    def __post_init__(self) -> None:
        if not (0 <= self.trace_decay <= 1 and 0 <= self.discount <= 1):
            raise UsageError("trace_decay and discount must lie between 0 and 1.")
        if not (self.scale >= 0 and self.predictor_lr_factor >= 0):
            raise UsageError("scale and predictor_lr_factor cannot be negative.")

    def workers(self, stages: Sequence[Stage], example: tuple[Any, Any]) -> list[Worker]:
        recurrent_model(stages)
        if not isinstance(example[0], Tensor):
            raise UsageError("Accumulate BP(λ) takes whole episodes as one tensor, with no marked ends.")
        require_mean_loss(stages, example)
        return [AccumulateBPWorker(stages[0], self, len(example[0]))]

    def plan(self, context: PlanContext) -> Plan:
        return (forward_op(context, 0, "train"),)


class AccumulateBPWorker(Worker):
    def __init__(self, stage: Stage, method: AccumulateBP, batch_size: int) -> None:
        super().__init__(stage)
        self.model, self.method = recurrent_model([stage]), method
        initial = self.model.initial_state(batch_size)
        self.layout = Layout(initial, self.model.batch_axis)
        width = self.layout.rows(tensors_in(initial)).shape[1]
        if method.trace_decay and 2 * batch_size * width**3 > MAX_TRACE_NUMBERS:
            raise UsageError(
                f"Traces for a state of {width} numbers in batches of {batch_size} would take more than "
                f"{MAX_TRACE_NUMBERS:,} numbers. Use a narrower network, a smaller batch or trace_decay=0."
            )
        self.part = stage.add("predictor", zeroed(nn.Linear(width, width)), method.predictor_lr_factor)
        # The first time step cannot show whether a later one draws.
        stage.part.uses_rng |= {"forward": True, "backward": True}

    def train(self, step: int, **message: Any) -> Result:
        (inputs, labels), model, method = message["batch"], self.model, self.method
        counts = labels_in_each_step(model, labels, inputs.shape[model.time_axis])
        total = max(1, sum(counts))
        unit = self.stage.loss_scale / total

        def advance(time: int, state: Any) -> tuple[Any, list[Tensor]]:
            features, state = model.unroll(inputs.narrow(model.time_axis, time, 1).clone(), state)
            if not counts[time]:
                return state, []
            wanted = labels[:, time : time + 1] if model.every_step else labels
            return state, [self.stage.task_loss(model.read(features), wanted) * (counts[time] / total)]

        state, before, traces = model.initial_state(len(inputs)), None, _Traces()
        gradients: Gradients = [None] * len(self.stage.part.learner.parameters)
        reported = torch.zeros((), device=self.part.device)
        for time in range(len(counts)):
            state, losses = self.stage.part.call((step, time), advance, time, state)
            tensors, is_last = self.layout.checked(state), time == len(counts) - 1
            after = self.layout.rows(tensors)
            synthetic = torch.zeros_like(after) if is_last else self._predict(after)
            roots, ones = [after, *losses], [torch.ones_like(each) for each in losses]
            seeds = [method.scale * unit * synthetic, *ones]
            found, _ = self.stage.part.gradients((step, time), roots, seeds, retain_graph=True)
            gradients = residuals.added(gradients, found)
            reported = reported + sum(each.detach() for each in losses)
            if before is not None:
                target = _gradient(roots, before, [method.discount * unit * synthetic, *ones]) / unit
                decay = 0.0 if is_last else method.discount * method.trace_decay
                traces.learn(before, after, target - self._predict(before), decay)
            before = after.detach().to(self.part.learner.parameters[0].dtype).requires_grad_()
            state = nested_like(state, self.layout.with_rows(tensors, before))
        self.stage.part.learner.apply(gradients)
        if traces.update is not None:
            self.part.learner.apply([-unit * traces.update[:, :-1], -unit * traces.update[:, -1]])
        return {"metrics": {"loss": reported}}

    @torch.no_grad()
    def _predict(self, rows: Tensor) -> Tensor:
        return self.part.module(rows.to(self.part.learner.parameters[0].dtype))


class _Traces:
    """Sums the predictor's update over an episode. The bias is the last column of its weights.

    A trace is a sum of products of a matrix and a row of features, one for each earlier time step. Keeping
    those apart is cheaper until they outnumber the features.
    """

    update: Tensor | None = None
    _matrices: Tensor | None = None
    """(batch, state, term, the weights' rows)"""
    _features: Tensor
    """(batch, term, the weights' columns)"""

    def learn(self, before: Tensor, after: Tensor, error: Tensor, decay: float) -> None:
        """Take the temporal-difference `error` at `before`, and carry the traces on to `after`."""
        features = F.pad(before.detach(), (0, 1), value=1.0)
        update = error.T @ features
        if self._matrices is not None:
            earlier = (error.unsqueeze(1) @ self._matrices.flatten(2)).view(-1, error.shape[1])
            update += earlier.T @ self._features.flatten(0, 1)
        self.update = update if self.update is None else self.update + update
        if decay:
            basis = torch.eye(before.shape[1], dtype=after.dtype, device=after.device)
            rows = [_gradient([after], before, [each.expand_as(after)]) for each in basis]
            self._carry(decay * torch.stack(rows, dim=1), features)

    def _carry(self, jacobians: Tensor, features: Tensor) -> None:
        matrices, terms = jacobians.unsqueeze(2), features.unsqueeze(1)
        if self._matrices is not None:
            carried = (jacobians @ self._matrices.flatten(2)).view_as(self._matrices)
            matrices, terms = torch.cat([carried, matrices], 2), torch.cat([self._features, terms], 1)
        if terms.shape[1] == 2 * (columns := terms.shape[2]):
            matrices = (terms.mT.unsqueeze(1) @ matrices).contiguous()
            terms = torch.eye(columns, dtype=terms.dtype, device=terms.device).expand(len(terms), -1, -1)
        self._matrices, self._features = matrices, terms


def _gradient(roots: Sequence[Tensor], leaf: Tensor, seeds: Sequence[Tensor]) -> Tensor:
    return torch.autograd.grad(roots, leaf, seeds, retain_graph=True, materialize_grads=True)[0]

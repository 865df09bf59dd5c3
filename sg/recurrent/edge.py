"""The edge between two windows of truncated BPTT. The engine and the user's own loop share this."""

from typing import Any

import torch
from torch import Tensor, nn

from sg import torch_internals
from sg.errors import UsageError
from sg.injection.injector import GradientInjector
from sg.injection.loss_scale import LossScale
from sg.predictors import PredictorSpec
from sg.predictors.cut_predictor import Prediction
from sg.recurrent.layout import BatchAxis, Layout, nested_like
from sg.recurrent.predictors import CUT, EdgePredictors
from sg.recurrent.sources import Entry, Exit
from sg.recurrent.term_weight import read_term_weight
from sg.trees import tensors_in


class WindowEdge(nn.Module):
    """Carries a recurrent state from window to window, and stands in for the gradient of all later windows.

    Begin each window with `enter`, and backpropagate what `leave` returns. Optimise the edge's parameters
    with the model's. With `predictor=None` it is plain truncated BPTT.

    Given `num_classes`, a predictor is told the next `lookahead` labels. Each of `positions` places in an
    episode has a predictor of its own. The synthetic gradient is multiplied by `scale` where the model takes
    it, and with `scale_target` also where it enters the target for the edge before. `auxiliary` weighs a loss
    for predicting, at one edge, the synthetic gradient of the next.
    """

    def __init__(
        self,
        state: Any,
        *,
        batch_axis: BatchAxis,
        predictor: PredictorSpec | None = "auto",
        num_classes: int | None = None,
        lookahead: int = 1,
        positions: int = 1,
        scale: float = 1.0,
        scale_target: bool = True,
        auxiliary: float = 0.0,
        seed: int = 0,
    ) -> None:
        super().__init__()
        if not (scale >= 0 and auxiliary >= 0):
            raise UsageError(f"scale and auxiliary cannot be negative, but are {scale} and {auxiliary}.")
        self.scale, self.scale_target, self.auxiliary = scale, scale_target, auxiliary
        self.layout = Layout(state, batch_axis)
        self.injector = GradientInjector(CUT)
        torch_internals.RUNNING_PASS.require()
        self.reader = LossScale()
        self.predictors = None
        if predictor is not None:
            rows = self.layout.rows(tensors_in(state))
            self.predictors = EdgePredictors(
                tuple(rows.shape), predictor, num_classes, lookahead, positions, auxiliary > 0, seed
            ).to(rows.device, torch.promote_types(rows.dtype, torch.float32))
        self.carried: dict[str, Any] = {}
        """All that the last window left for the next, as plain containers and tensors."""
        self.measures: dict[str, Tensor] = {}
        """The last window's `sg_norm` and, after its backward pass, `predictor_loss`, where it had them."""
        self._entry: Entry | None = None
        self._entered = False

    def enter(self, initial: Any) -> Any:
        """The state to start this window from: the carried one, but `initial` where an episode starts."""
        if not (self.training and torch.is_grad_enabled()):
            raise UsageError("A window's edge is for training. To evaluate, run the model without it.")
        self._entered, self._entry, self.measures = True, None, {}
        fresh = self.layout.checked(initial)
        tensors, ended = self.carried.get("state"), self.carried.get("ended")
        if tensors is None:
            return initial
        if [each.shape for each in tensors] != [each.shape for each in fresh]:
            raise UsageError("The batch size changed in the middle of an episode. End it with ends=True.")
        # A loaded checkpoint may have been saved on another device.
        tensors = [old.to(new.device) for old, new in zip(tensors, fresh, strict=True)]
        if self.predictors is not None:
            self._entry = Entry(self.predictors, self.layout.rows(tensors), self.carried, self.measures)
            self._entry.live = self.injector(self._entry.rows, self._entry)
            tensors = self.layout.with_rows(tensors, self._entry.live)
        state = nested_like(initial, tensors)
        return state if ended is None else self.layout.reset(state, ended.to(fresh[0].device), initial)

    def leave(
        self,
        state: Any,
        loss: Tensor | None = None,
        output: Tensor | None = None,
        labels: Any = None,
        *,
        upcoming: Tensor | None = None,
        ends: Tensor | bool = False,
        position: int = 0,
        term_weight: float | None = None,
    ) -> Tensor:
        """The window's `loss`, or zero, whose backward pass also sends the synthetic gradient into `state`.

        `ends` is True if every episode ends here, or marks their last steps, (batch, steps). One label's
        weight in the loss is read from its `output` (and, for regression, `labels`), unless it is stated.
        """
        if not self._entered:
            raise UsageError("Call enter() at the start of each window, and leave() once at its end.")
        entry, self._entry, self._entered = self._entry, None, False
        tensors = self.layout.checked(state)
        rows = self.layout.rows(tensors)
        if loss is not None and loss.ndim:
            raise UsageError(f"The window's loss must be one number, not of shape {tuple(loss.shape)}.")
        marks = _end_marks(ends, rows)
        ended = marks[:, -1] if marks is not None and marks[:, -1].any() else None
        goes_on = ends is not True and (ended is None or not ended.all())
        weight = term_weight
        if weight is None and loss is not None and self.predictors is not None:
            weight = read_term_weight(self.reader, loss, output, labels)
        weight = weight or self.carried.get("weight")
        if loss is None:
            loss = rows.new_zeros((), dtype=torch.promote_types(rows.dtype, torch.float32))
        carried: dict[str, Any] = {"weight": weight}
        if goes_on:
            carried |= {"state": [each.detach().clone() for each in tensors], "ended": ended}
        prediction = auxiliary = None
        if self.predictors is not None and goes_on:
            code = self.predictors.encoded(upcoming, rows.detach())
            carried |= {"code": code, "position": position}
            # Before the first loss nothing is known of its scale, and the predictors know nothing either.
            if weight is not None:
                prediction = self._predict(self.predictors.at(position), rows.detach(), code, ended)
        self.carried = carried
        if prediction is not None:
            (synthetic,) = prediction.gradients
            if entry is not None and self.scale != 1 and not self.scale_target:
                entry.restore_bootstrap(rows, synthetic * (1 - self.scale))
            if entry is not None and self.auxiliary:
                auxiliary = entry.auxiliary_loss(synthetic, marks)
            prediction = prediction._replace(gradients=[synthetic * self.scale])
        if entry is not None:
            entry.live = None
        source = Exit(entry, weight, prediction, None if auxiliary is None else self.auxiliary)
        return self.injector((loss, rows, auxiliary), source)[0]

    def get_extra_state(self) -> dict[str, Any]:
        return self.carried

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.carried = state

    def _predict(
        self, predictor: nn.Module, rows: Tensor, code: Tensor | None, ended: Tensor | None
    ) -> Prediction:
        with torch.no_grad():
            prediction = predictor([rows], code)
        (synthetic,) = prediction.gradients
        if ended is not None:
            synthetic = synthetic.masked_fill(ended.unsqueeze(1), 0)
        self.measures["sg_norm"] = synthetic.norm() / len(rows) ** 0.5
        return prediction._replace(gradients=[synthetic])


def _end_marks(ends: Tensor | bool, rows: Tensor) -> Tensor | None:
    if isinstance(ends, bool):
        return None
    if not isinstance(ends, Tensor) or ends.dtype != torch.bool or ends.ndim != 2 or len(ends) != len(rows):
        raise UsageError(f"`ends` must be True, False, or a boolean tensor of shape ({len(rows)}, steps).")
    return ends.to(rows.device)

"""What the injector does in a window's backward pass: at its last state, and then at its first."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sg.errors import UsageError
from sg.injection.injector import Gradients
from sg.recurrent.predictors import EdgePredictors


class Entry:
    """The window's first state. The gradient that reaches it is the target for the prediction made there.

    The prediction is made again, since an optimiser step and perhaps a checkpoint lie in between.
    """

    positions: Sequence[int] = (0,)

    def __init__(
        self, predictors: EdgePredictors, rows: Tensor, carried: dict[str, Any], measures: dict[str, Tensor]
    ) -> None:
        self.predictors, self.rows, self.measures = predictors, rows, measures
        self.predictor = predictors.at(carried["position"])
        self.parameters: Sequence[Tensor] = [
            each for each in self.predictor.parameters() if each.requires_grad
        ]
        self.code = None if carried["code"] is None else carried["code"].to(rows.device)
        self.going = None if carried["ended"] is None else ~carried["ended"].to(rows.device)
        self.live: Any = None
        """`rows` as the window uses them. Dropped once it is over, since their graph leads back here."""
        self.unit: Tensor | None = None
        """One label's weight in this backward pass."""
        self.through_exit = False
        self.correction: Tensor | None = None

    def restore_bootstrap(self, last: Tensor, withheld: Tensor) -> None:
        """Add to the target the part of the next synthetic gradient that the model was not given."""
        if last.requires_grad:
            (self.correction,) = torch.autograd.grad(
                last, self.live, withheld, retain_graph=True, allow_unused=True
            )

    def auxiliary_loss(self, synthetic: Tensor, ends: Tensor | None) -> Tensor | None:
        """The error in predicting the next edge's `synthetic` from this one, within one episode."""
        unbroken = torch.ones_like(self.rows[:, 0], dtype=torch.bool) if self.going is None else self.going
        if ends is not None:
            unbroken = unbroken & ~ends.any(1)
        head = self.predictors.auxiliary
        if head is None or not unbroken.any():
            return None
        (guess,) = head([self.live[unbroken]], _chosen(self.code, unbroken)).gradients
        return (guess - synthetic[unbroken]).square().sum()

    def __call__(self, arriving: Gradients, learn: bool) -> tuple[Gradients, Gradients]:
        (gradient,) = arriving
        if not self.through_exit:
            raise UsageError(
                "Backpropagate the loss that leave() returns: only it carries the synthetic gradient."
            )
        if gradient is None or self.unit is None or not learn:
            return (None,), (None,) * len(self.parameters)
        target = gradient / self.unit.masked_fill(self.unit == 0, 1)
        target = _chosen(target if self.correction is None else target + self.correction, self.going)
        with torch.enable_grad():
            prediction = self.predictor([_chosen(self.rows, self.going)], _chosen(self.code, self.going))
            error = self.predictor.error(prediction, [target], 1.0)
            # Scaled like the user's loss, so that accumulation and a GradScaler treat both alike.
            loss = self.predictor.with_label_loss(error, prediction) * (len(target) * self.unit.abs())
        self.measures["predictor_loss"] = error.detach()
        return (None,), torch.autograd.grad(loss, self.parameters, allow_unused=True)


class Exit:
    """The window's loss, last state and auxiliary loss. Whatever scales the first now scales the others."""

    parameters: Sequence[Tensor] = ()

    def __init__(
        self, entry: Entry | None, weight: float | None, synthetic: Tensor | None, auxiliary: float | None
    ) -> None:
        self.entry, self.weight = entry, weight
        factors = {1: synthetic, 2: auxiliary}
        self.factors = [factor for factor in factors.values() if factor is not None]
        self.positions: Sequence[int] = [0, *(key for key, factor in factors.items() if factor is not None)]

    def __call__(self, arriving: Gradients, learn: bool) -> tuple[Gradients, Gradients]:
        outer = arriving[0]
        if self.entry is not None:
            self.entry.through_exit = True
        if outer is None or self.weight is None:
            return arriving, ()
        unit = outer.to(torch.promote_types(outer.dtype, torch.float32)) * self.weight
        if self.entry is not None:
            self.entry.unit = unit
        return (outer, *(unit * factor for factor in self.factors)), ()


def _chosen(tensor: Any, rows: Tensor | None) -> Any:
    return tensor if tensor is None or rows is None else tensor[rows]

"""The loss given to `decouple`: heads are trained under it, and the loop's own is checked against it.

The loop may differentiate any multiple of that loss, as accumulation and a GradScaler do. The gradient at the
model's output shows which.
"""

import copy
import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from sg.errors import UsageError
from sg.injection.loss_scale import CHECKED_PASSES, Reading, Trust, watch_gradient
from sg.losses import Loss, task_loss
from sg.predictors.monitor import WINDOW
from sg.predictors.objective import BatchLoss, Objective, batch_tensors, made
from sg.predictors.outputs import Output, result_positions
from sg.predictors.side_inputs import SideInputs
from sg.randomness import global_states, set_global_states
from sg.replay.module_calls import runs_only_known_code
from sg.trees import TensorSlots, detached, map_tensors, tensors_in

_TOLERANCE, _HALF_TOLERANCE = 1e-3, 0.1


@dataclass
class LossInPass:
    """`template` is that pass's output with no graph, and `shapes` are those of its tensors."""

    objective: Objective
    template: Any
    positions: Sequence[int]
    shapes: tuple[torch.Size, ...]
    labels: Any
    inputs: SideInputs
    own_factor: Tensor | float
    is_fixed: bool
    """Whether the loss is PyTorch's or sg's, and nothing can change it before the backward pass."""

    def for_heads(self, outputs: Sequence[Output]) -> BatchLoss | None:
        """The loss for heads that make these outputs."""
        objective = self.objective
        if not objective.can_use(made(self.positions, outputs)):
            return None
        weights = detached(objective.weights)
        loss = BatchLoss(
            objective, self.template, self.positions, self._sizes_of, self.labels, self.inputs, weights
        )
        loss.own_factor = self.own_factor
        return loss

    def _sizes_of(self, output: Output) -> tuple[int, ...]:
        return output.positions(self.shapes[self.positions[output.index]])


class DeclaredLoss:
    _passes = 0
    _copy: nn.Module | None = None
    _misfit: Tensor | bool = False
    """Whether a pass whose check was put off failed it."""

    def __init__(self, loss: Loss) -> None:
        self.loss = loss
        self._objectives: dict[Hashable, Objective] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {"loss": self.loss, "_objectives": {}}

    def objective(self, output: Any, labels: Any, inputs: SideInputs) -> Objective:
        loss = self._unchanging_loss() or self.loss
        key = loss is self.loss, *((each.ndim, each.requires_grad) for each in tensors_in(output))
        if key not in self._objectives:
            with same_draws(output):
                self._objectives[key] = Objective(loss, output, labels, inputs, any_factor=True)
        return self._objectives[key]

    def _unchanging_loss(self) -> Loss | None:
        """A library's function, or a private copy of a PyTorch loss that still has its first settings."""
        loss = self.loss
        if type(loss) is FunctionType:
            return loss if loss.__globals__.get("__name__") in ("torch.nn.functional", "sg.losses") else None
        if not (isinstance(loss, nn.Module) and runs_only_known_code(loss)) or loss.state_dict():
            return None
        self._copy = self._copy or copy.deepcopy(loss)
        return self._copy if vars(loss) == vars(self._copy) else None

    def on(self, output: Any, labels: Any, inputs: SideInputs) -> LossInPass:
        """The loss in the pass that returned `output`."""
        objective, tensors = self.objective(output, labels, inputs), tensors_in(output)
        positions, shapes = result_positions(output), tuple(each.shape for each in tensors)
        kept = (
            _widened(each if at in objective.read else each.new_empty(0)) for at, each in enumerate(tensors)
        )
        template = TensorSlots(output, range(len(tensors))).fill(kept)
        own_factor: Tensor | float = 1.0
        if (own := objective.own_loss) is not None:  # under accumulation, transformers divides by all labels
            plain = own(tensors[positions[0]].detach(), batch_tensors(labels, inputs))
            own_factor = (tensors[own.position].detach() / plain).nan_to_num(1, 1, 1)
        is_fixed = objective.loss is self._unchanging_loss() and not (objective.weights or own)
        return LossInPass(objective, template, positions, shapes, labels, inputs, own_factor, is_fixed)

    def watch(self, output: Any, labels: Any, inputs: SideInputs) -> Reading:
        """A reading of the factor on the loss, which is filled in by the first gradient at `output`."""
        objective, reading = self.objective(output, labels, inputs), Reading()
        leaves = map_tensors(lambda each: _widened(each).requires_grad_(each.grad_fn is not None), output)
        pairs = [
            pair for pair in zip(tensors_in(output), tensors_in(leaves), strict=True) if pair[1].requires_grad
        ]
        # It gets the state and the random numbers that the loop's own call is about to get.
        with same_draws(output), objective.undone():
            value = task_loss(self.loss, map_tensors(Tensor.clone, leaves), labels)
            if not (isinstance(value, Tensor) and value.ndim == 0 and value.requires_grad):
                raise UsageError("The loss must be one number, a mean or a sum, and depend on the output.")
            expected = torch.autograd.grad(value, [leaf for _, leaf in pairs], allow_unused=True)
        self._passes += 1
        if self._passes % WINDOW == 0:
            misfit, self._misfit = self._misfit, False
            _require_fit(misfit)
        used = [(tensor, each) for (tensor, _), each in zip(pairs, expected, strict=True) if each is not None]
        for tensor, gradient in used:
            is_half = tensor.element_size() < 4 or torch.is_autocast_enabled(tensor.device.type)
            puts_off = len(used) == 1 and self._passes > CHECKED_PASSES and _reading_waits(tensor)
            measure = self._unread_factor if puts_off else _read_factor
            watch_gradient(
                tensor, reading, partial(measure, _HALF_TOLERANCE if is_half else _TOLERANCE), gradient
            )
        return reading

    def _unread_factor(self, tolerance: float, expected: Tensor, gradient: Tensor) -> tuple[Tensor, Trust]:
        factor, misfit = _factor(tolerance, expected, gradient)
        self._misfit = misfit | self._misfit
        return factor, Trust.EXACT


def _reading_waits(tensor: Tensor) -> bool:
    return not tensor.is_cpu


def _widened(tensor: Tensor) -> Tensor:
    """Detached. Without a GradScaler's factor, its gradient would underflow in float16."""
    is_cast = tensor.dtype == torch.float16 and torch.is_autocast_enabled(tensor.device.type)
    return tensor.detach().float() if is_cast else tensor.detach()


def _factor(tolerance: float, expected: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    """`gradient` over `expected`, or NaN after an overflow, and whether it is no multiple of that."""
    dtype = torch.promote_types(gradient.dtype, torch.float32)
    expected, gradient = expected.flatten().to(dtype), gradient.flatten().to(dtype)
    size = gradient.norm()
    factor = ((gradient * expected).sum() / expected.square().sum()).where(size != 0, 0)
    fits = (gradient - factor * expected).norm() <= tolerance * size
    return factor.where(size.isfinite(), math.nan), ~fits & size.isfinite() & (size != 0)


def _read_factor(tolerance: float, expected: Tensor, gradient: Tensor) -> tuple[float, Trust]:
    factor, misfit = _factor(tolerance, expected, gradient)
    _require_fit(misfit)
    value = factor.item()
    return value, Trust.EXACT if value else Trust.ZERO


def _require_fit(misfit: Tensor | bool) -> None:
    if misfit:
        raise UsageError(
            "The loss that was differentiated is no multiple of loss(output, labels), for the loss given to "
            "decouple() and the labels given to conditioned_on. Give those the loop's own. If it has further "
            "terms on purpose, state the factor: conditioned_on(y, loss_scale=1)."
        )


@contextmanager
def same_draws(tensors: Any) -> Iterator[None]:
    """Afterwards, put the generators back."""
    states = global_states()
    try:
        with torch.random.fork_rng({each.device.index for each in tensors_in(tensors) if each.is_cuda}):
            yield
    finally:
        set_global_states(states)

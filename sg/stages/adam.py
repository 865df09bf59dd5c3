"""PyTorch's fused Adam kernel, without the Python around it, which costs more than a small layer's update."""

from collections.abc import Sequence
from itertools import chain
from operator import is_
from typing import Any

from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer

from sg import torch_internals


def direct_update(optimizer: Optimizer, parameters: Sequence[Tensor]) -> "DirectUpdate | None":
    """None unless the optimiser is plain Adam, and every parameter has had a step."""
    group = optimizer.param_groups[0]
    if type(optimizer) not in (Adam, AdamW) or not group["fused"] or group["amsgrad"]:
        return None
    if torch_internals.DIRECT_ADAM.obstacle or len(optimizer.param_groups) > 1:
        return None
    same = list(map(id, group["params"])) == list(map(id, parameters))
    if not same or not all(each.is_cpu and optimizer.state.get(each) for each in parameters):
        return None
    if len({each.dtype for each in parameters}) > 1 or isinstance(group["lr"], Tensor):
        return None
    return DirectUpdate(optimizer, parameters)


class DirectUpdate:
    """`optimizer.step()`, for as long as nothing of the optimiser but its rate changes."""

    def __init__(self, optimizer: Optimizer, parameters: Sequence[Tensor]) -> None:
        self._optimizer = optimizer
        self._group = group = optimizer.param_groups[0]
        states = [optimizer.state[each] for each in parameters]
        # The parameters themselves: a detached one would be left behind by `parameter.data = ...`.
        self._rows = [
            (
                each,
                state["exp_avg"],
                state["exp_avg_sq"],
                state["step"],
                state["step"].numpy().reshape(1).data,
            )
            for each, state in zip(parameters, states, strict=True)
        ]
        decoupled = group["decoupled_weight_decay"]
        self._kernel = torch_internals.fused_adamw if decoupled else torch_internals.fused_adam
        self._settings = {key: group[key] for key in ("weight_decay", "eps", "amsgrad", "maximize")}
        self._settings["beta1"], self._settings["beta2"] = group["betas"]
        self._contents = self._read_contents()

    def is_current(self) -> bool:
        contents = self._read_contents()
        return (
            len(contents) == len(self._contents)
            and all(map(is_, contents, self._contents))
            and not torch_internals.has_step_hooks(self._optimizer)
        )

    def __call__(self, gradients: Sequence[Tensor | None]) -> None:
        given = [(grad, *row) for grad, row in zip(gradients, self._rows, strict=True) if grad is not None]
        if given:
            grads, weights, first, second, steps, counters = zip(*given, strict=True)
            # Through memory, since each call into PyTorch hands the GIL to another thread.
            for counter in counters:
                counter[0] += 1
            with torch_internals.below_autograd():
                self._kernel(weights, grads, first, second, [], steps, lr=self._group["lr"], **self._settings)

    def _read_contents(self) -> list[Any]:
        optimizer, group = self._optimizer, self._group
        return [
            *optimizer.param_groups,
            *{**group, "lr": type(group["lr"])}.values(),
            *group["params"],
            *group["betas"],
            *chain.from_iterable(map(dict.values, optimizer.state.values())),
        ]

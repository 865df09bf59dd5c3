"""PyTorch's fused Adam kernel, without the Python around it, which costs more than a small layer's update."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer

Update = Callable[[Sequence[Any]], None]


def direct_update(optimizer: Optimizer, parameters: Sequence[Tensor]) -> Update | None:
    """What `optimizer.step()` would do with a gradient for every parameter, if it is plain Adam under way."""
    group = optimizer.param_groups[0]
    hooked = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    if type(optimizer) not in (Adam, AdamW) or hooked or not group["fused"] or group["amsgrad"]:
        return None
    same = list(map(id, group["params"])) == list(map(id, parameters))
    if not same or not all(each.is_cpu and each in optimizer.state for each in parameters):
        return None
    if len({each.dtype for each in parameters}) > 1 or isinstance(group["lr"], Tensor):
        return None
    # The parameters themselves: a detached one would be left behind by `parameter.data = ...`.
    weights = list(parameters)
    steps, first, second = (
        [optimizer.state[each][key] for each in parameters] for key in ("step", "exp_avg", "exp_avg_sq")
    )
    kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
    beta1, beta2 = group["betas"]
    settings = {key: group[key] for key in ("weight_decay", "eps", "amsgrad", "maximize")}
    ones = [torch.ones_like(step) for step in steps]

    @torch.no_grad()
    def update(gradients: Sequence[Any]) -> None:
        torch._foreach_add_(steps, ones)
        kernel(
            weights,
            list(gradients),
            first,
            second,
            [],
            steps,
            lr=group["lr"],
            beta1=beta1,
            beta2=beta2,
            **settings,
        )

    return update

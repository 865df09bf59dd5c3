"""PyTorch's fused Adam kernel, without the Python around it, which costs more than a small layer's update."""

from collections.abc import Callable, Sequence

from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer

from sg import torch_internals

Update = Callable[[Sequence[Tensor | None]], None]


def direct_update(optimizer: Optimizer, parameters: Sequence[Tensor]) -> Update | None:
    """`optimizer.step()` without its hooks, if it is plain Adam and every parameter has had a step."""
    group = optimizer.param_groups[0]
    if type(optimizer) not in (Adam, AdamW) or not group["fused"] or group["amsgrad"]:
        return None
    if torch_internals.DIRECT_ADAM.obstacle:
        return None
    same = list(map(id, group["params"])) == list(map(id, parameters))
    if not same or not all(each.is_cpu and each in optimizer.state for each in parameters):
        return None
    if len({each.dtype for each in parameters}) > 1 or isinstance(group["lr"], Tensor):
        return None
    states = [optimizer.state[each] for each in parameters]
    # The parameters themselves: a detached one would be left behind by `parameter.data = ...`.
    rows = [
        (each, state["exp_avg"], state["exp_avg_sq"], state["step"], state["step"].numpy().reshape(1).data)
        for each, state in zip(parameters, states, strict=True)
    ]
    kernel = torch_internals.fused_adamw if group["decoupled_weight_decay"] else torch_internals.fused_adam
    settings = {key: group[key] for key in ("weight_decay", "eps", "amsgrad", "maximize")}
    settings["beta1"], settings["beta2"] = group["betas"]

    def update(gradients: Sequence[Tensor | None]) -> None:
        given = [
            (gradient, *row) for gradient, row in zip(gradients, rows, strict=True) if gradient is not None
        ]
        if given:
            slopes, weights, first, second, steps, counters = zip(*given, strict=True)
            # Through memory, since each call into PyTorch hands the GIL to another thread.
            for counter in counters:
                counter[0] += 1
            with torch_internals.below_autograd():
                kernel(weights, slopes, first, second, [], steps, lr=group["lr"], **settings)

    return update

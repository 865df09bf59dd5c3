"""PyTorch's Muon for hidden matrices and its AdamW for the rest, as one optimiser."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim import AdamW, Muon, Optimizer
from torch.overrides import TorchFunctionMode

from sg.errors import UsageError
from sg.kernels import cpu_has_bf16
from sg.optim.roles import Parameters

_SMALLEST_WIDENED = 1024


def muon(
    parameters: Parameters,
    lr: float = 1e-3,
    *,
    adamw_lr: float | None = None,
    weight_decay: float = 0.01,
    momentum: float = 0.95,
    nesterov: bool = True,
    adjust_lr_fn: str = "match_rms_adamw",
    betas: tuple[float, float] = (0.9, 0.999),
) -> Optimizer:
    """An `optimizer` for `sg.Engine`. AdamW trains embeddings, readouts, vectors, kernels and predictors.

    Muon's step is scaled to the size of AdamW's, so one rate serves both unless `adamw_lr` is given.
    """
    if not isinstance(parameters, Parameters):
        raise UsageError(
            "sg.optim.muon needs the parameters that sg.Engine passes, as in "
            "`optimizer=partial(sg.optim.muon, lr=3e-3)`. In your own loop, use torch.optim.Muon."
        )
    groups = parameters if isinstance(parameters[0], dict) else [{"params": parameters}]
    matrices: list[dict[str, Any]] = []
    others: list[dict[str, Any]] = []
    for group in groups:
        forced = group.get("muon")
        for chosen, wanted in ((matrices, True), (others, False)):
            members = [
                each
                for each in group["params"]
                if (each in parameters.hidden if forced is None else forced) == wanted
            ]
            if members:
                chosen.append({**group, "params": members, "muon": wanted})
    inner: list[Optimizer] = []
    if matrices:
        inner.append(Muon(matrices, lr, weight_decay, momentum, nesterov, adjust_lr_fn=adjust_lr_fn))
        if matrices[0]["params"][0].is_cpu and not cpu_has_bf16():
            inner[0].step = _WidenedProducts().wrapping(inner[0].step)  # type: ignore[method-assign]
    if others:
        fused = all(each.is_contiguous() for group in others for each in group["params"])
        rate = lr if adamw_lr is None else adamw_lr
        inner.append(AdamW(others, rate, betas, weight_decay=weight_decay, fused=fused))
    optimizer = inner[0] if len(inner) == 1 else MuonWithAdamW(*inner)
    optimizer.defaults["muon"] = None  # a setting that a group may have
    return optimizer


class _WidenedProducts(TorchFunctionMode):
    """Muon multiplies in bfloat16, which many processors emulate at a tenth of their speed in float32."""

    def wrapping(self, step: Callable[..., Any]) -> Callable[..., Any]:
        def widened_step(*args: Any, **kwargs: Any) -> Any:
            with self:
                return step(*args, **kwargs)

        return widened_step

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_product = getattr(function, "__name__", "") in ("matmul", "addmm")
        if is_product and args[0].dtype == torch.bfloat16 and args[-1].numel() >= _SMALLEST_WIDENED:
            return function(*(each.float() for each in args), **(kwargs or {})).bfloat16()
        return function(*args, **(kwargs or {}))


class MuonWithAdamW(Optimizer):
    """Holds the groups and the state of both, so that schedules and checkpoints see one optimiser."""

    def __init__(self, muon: Optimizer, adamw: Optimizer) -> None:
        super().__init__([*muon.param_groups, *adamw.param_groups], {})
        self.defaults = {**adamw.defaults, **muon.defaults, "adamw_lr": adamw.defaults["lr"]}
        self._muon, self._adamw = muon, adamw

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        # Loading a state replaces the groups and the state.
        for inner, is_muon in ((self._muon, True), (self._adamw, False)):
            inner.param_groups = [group for group in self.param_groups if group["muon"] == is_muon]
            inner.state = self.state
            inner.step()

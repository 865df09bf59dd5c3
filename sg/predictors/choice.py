"""From a kind's name or a factory to a predictor."""

from collections.abc import Callable, Collection, Mapping

import psutil
import torch
from torch import nn

from sg.errors import UsageError, unknown
from sg.predictors.conv import Conv
from sg.predictors.critic import Critic
from sg.predictors.labels import LARGE_VOCABULARY
from sg.predictors.linear import Linear
from sg.predictors.mlp import MLP
from sg.predictors.site import Site

Factory = Callable[[Site], nn.Module]
PredictorSpec = str | Factory | Mapping[str, str | Factory]

# Weights, gradients and Adam's two moments, in float32.
_BYTES_PER_WEIGHT = 16


def auto(site: Site) -> nn.Module:
    """A critic where there are labels and its head would be small; otherwise a regressor that fits the shape."""
    if site.labelled and (site.num_classes or 0) <= LARGE_VOCABULARY:
        return Critic(site)
    return Conv(site) if site.is_map else MLP(site)


KINDS: dict[str, Factory] = {"auto": auto, "linear": Linear, "mlp": MLP, "conv": Conv, "critic": Critic}


def factory_for(spec: PredictorSpec, cut: str, cuts: Collection[str]) -> Factory:
    """The factory that `spec` gives `cut`. A mapping goes by cut name, with "*" for the rest."""
    if isinstance(spec, Mapping):
        for name in spec:
            if name != "*" and name not in cuts:
                raise unknown("cut", name, cuts)
        spec = spec.get(cut, spec.get("*", "auto"))
    if isinstance(spec, nn.Module):
        raise UsageError(
            "Give a factory, `lambda site: module`, so that each cut has a predictor of its own."
        )
    if not isinstance(spec, str):
        return spec
    if spec not in KINDS:
        raise unknown("predictor", spec, KINDS)
    return KINDS[spec]


def refuse_oversized(factory: Factory, site: Site) -> None:
    """Size a built-in kind without allocating it. A user's factory may have side effects, so it is not tried."""
    if getattr(factory, "func", factory) not in KINDS.values():
        return
    with torch.device("meta"):
        needed = _BYTES_PER_WEIGHT * sum(parameter.numel() for parameter in factory(site).parameters())
    limit = psutil.virtual_memory().total
    if needed > limit:
        raise UsageError(
            f"The predictor at cut '{site.cut}' needs {needed / 2**30:,.0f} GiB to train; the limit is this "
            f"machine's {limit / 2**30:,.0f} GiB of memory."
        )

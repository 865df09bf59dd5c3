"""From a kind's name or a factory to a predictor."""

from collections.abc import Callable, Collection, Mapping

from torch import nn

from sg.errors import UsageError, unknown
from sg.predictors.conv import Conv
from sg.predictors.critic import Critic
from sg.predictors.linear import Linear
from sg.predictors.mlp import MLP
from sg.predictors.site import LARGE_VOCABULARY, Site

Factory = Callable[[Site], nn.Module]
PredictorSpec = str | Factory | Mapping[str, str | Factory]


def auto(site: Site) -> nn.Module:
    """A critic where a head of a fair size can stand in for the model; else a regressor for the shape."""
    if site.has_head and (site.outputs or site.shares_readout or (site.num_classes or 0) <= LARGE_VOCABULARY):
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

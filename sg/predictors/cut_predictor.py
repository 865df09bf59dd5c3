"""The predictors of one cut, and the units they work in. The engine and `decouple` share this."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sg.errors import UsageError
from sg.predictors.choice import Factory
from sg.predictors.site import Site
from sg.randomness import seeded


class Prediction(NamedTuple):
    """For each tensor at the cut: the gradient of each sample's own loss, and a critic's value for it."""

    gradients: list[Tensor]
    losses: list[Tensor | None]
    units: list[Tensor | float]
    """Weights on the squared error that make it near 1, so that plain SGD can train the predictor too."""
    label_weights: list[float]
    """How much each of `losses` counts in the predictor's own loss."""
    terms: int
    """How many terms the batch's mean loss has: samples, or tokens where each has a label."""


class CutPredictor(nn.Module):
    """One predictor for each tensor that carries a gradient over a cut.

    A predictor is any module called as `predictor(activation, labels)`. It returns the gradient of each
    sample's own loss, so what it learns depends on neither the batch size nor the loss's scale.
    """

    def __init__(self, sites: Sequence[Site], factory: Factory, seed: int) -> None:
        super().__init__()
        self.sites = list(sites)
        with seeded(seed, "predictor", sites[0].cut):
            self.members = nn.ModuleList(factory(site) for site in sites)

    def aligned(self, activations: Sequence[Tensor], labels: Any) -> list[Tensor | None]:
        """The labels for each predictor, or None for one that takes none."""
        return [
            site.aligned(labels, activation) if getattr(member, "conditioned", site.labelled) else None
            for site, member, activation in zip(self.sites, self.members, activations, strict=True)
        ]

    def forward(self, activations: Sequence[Tensor], labels: Any) -> Prediction:
        """Pass detached activations, so that the predictor's loss cannot reach the model."""
        terms = max(
            activation.shape[: 2 if site.per_token else 1].numel()
            for site, activation in zip(self.sites, activations, strict=True)
        )
        prediction = Prediction([], [], [], [], terms)
        dtype = next((parameter.dtype for parameter in self.parameters()), None)
        inputs = [activation.to(dtype or activation.dtype) for activation in activations]
        for site, member, activation, aligned in zip(
            self.sites, self.members, inputs, self.aligned(inputs, labels), strict=True
        ):
            try:
                output = member(activation, aligned)
            except IndexError:
                site.explain(aligned)
                raise
            gradient, loss = output if isinstance(output, tuple) else (output, None)
            if not isinstance(gradient, Tensor) or gradient.shape != activation.shape:
                found = tuple(gradient.shape) if isinstance(gradient, Tensor) else type(gradient).__name__
                raise UsageError(
                    f"The predictor at cut '{site.cut}' returned {found} for an activation of shape "
                    f"{tuple(activation.shape)}."
                )
            prediction.gradients.append(gradient.to(torch.promote_types(activation.dtype, torch.float32)))
            prediction.losses.append(loss)
            weigh = getattr(member, "error_weight", None)
            prediction.units.append(weigh(activation.detach()) if weigh else 1.0)
            prediction.label_weights.append(getattr(member, "label_weight", 0.0))
        return prediction


def agreement(cut: str, synthetic: Sequence[Tensor], true: Sequence[Tensor | None]) -> dict[str, float]:
    """How well a synthetic gradient matches the true one. Signs are compared where the true one has any."""
    pairs = [
        (predicted, exact) for predicted, exact in zip(synthetic, true, strict=True) if exact is not None
    ]
    predicted, exact = (
        torch.cat([each.detach().double().flatten() for each in side]) for side in zip(*pairs, strict=True)
    )
    tiny = torch.finfo(torch.float64).tiny
    measures = {
        "cosine": predicted @ exact / (predicted.norm() * exact.norm()).clamp_min(tiny),
        "norm_ratio": predicted.norm() / exact.norm() if exact.any() else predicted.new_zeros(()),
        "sign_agreement": (predicted * exact > 0).sum() / exact.count_nonzero().clamp_min(1),
    }
    return {f"cut/{cut}/{name}": value.item() for name, value in measures.items()}

"""The predictors of one cut, and the units they work in. The engine and `decouple` share this."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sg.errors import UsageError
from sg.predictors.base import Context, Predictor
from sg.predictors.choice import Factory
from sg.predictors.head import fixed_rows
from sg.predictors.objective import BatchLoss
from sg.predictors.side_inputs import SideInputs
from sg.predictors.site import Site
from sg.randomness import seeded
from sg.trees import detached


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
    weight: Tensor | None = None
    """One term's share of the loss, where the loss itself was run."""
    distances: Sequence[Callable[[Tensor, Tensor], Tensor] | None] = ()
    """Those of predictors that have their own."""
    seen: Sequence[tuple[Tensor, Tensor | None]] = ()
    """Each activation and its labels, if any predictor keeps state."""


class CutPredictor(nn.Module):
    """One predictor for each tensor that carries a gradient over a cut.

    A predictor is a `Predictor`, or any module called as `predictor(activation, labels)`. It returns the
    gradient of each sample's own loss, so what it learns depends on neither the batch size nor the loss's
    scale.
    """

    def __init__(self, sites: Sequence[Site], factory: Factory, seed: int) -> None:
        super().__init__()
        self.sites = list(sites)
        with seeded(seed, "predictor", sites[0].cut):
            self.members = nn.ModuleList(factory(site) for site in sites)

    def own(self, method: str) -> list[Any]:
        """For each predictor, one of the methods that a `Predictor` may define, or None."""
        return [getattr(each, method) if isinstance(each, Predictor) else None for each in self.members]

    def aligned(self, activations: Sequence[Tensor], labels: Any) -> list[Tensor | None]:
        """The labels for each predictor, or None for one that takes none."""
        return [
            site.aligned(labels, activation) if getattr(member, "conditioned", site.labelled) else None
            for site, member, activation in zip(self.sites, self.members, activations, strict=True)
        ]

    def forward(
        self,
        activations: Sequence[Tensor],
        labels: Any,
        inputs: SideInputs | None = None,
        loss: BatchLoss | None = None,
    ) -> Prediction:
        """Pass detached activations, so that the predictor's loss cannot reach the model."""
        terms = max(map(Site.terms, self.sites, activations))
        prediction = Prediction([], [], [], [], terms)
        dtype = next((parameter.dtype for parameter in self.parameters()), None)
        activations = [activation.to(dtype or activation.dtype) for activation in activations]
        seen = list(zip(activations, self.aligned(activations, labels), strict=True))
        for site, member, (activation, aligned) in zip(self.sites, self.members, seen, strict=True):
            context = context_for(site, activation, labels, inputs or {}, loss)
            try:
                output = member(activation, aligned, *[context] * isinstance(member, Predictor))
            except IndexError:
                site.explain(labels if aligned is None and isinstance(labels, Tensor) else aligned)
                raise
            gradient, own_loss = output if isinstance(output, tuple) else (output, None)
            if not isinstance(gradient, Tensor) or gradient.shape != activation.shape:
                found = tuple(gradient.shape) if isinstance(gradient, Tensor) else type(gradient).__name__
                raise UsageError(
                    f"The predictor at cut '{site.cut}' returned {found} for an activation of shape "
                    f"{tuple(activation.shape)}."
                )
            weigh = getattr(member, "error_weight", None)
            if context.mask is not None and not site.per_token:
                gradient = gradient.where(context.mask.unsqueeze(-1), 0)
            prediction.gradients.append(gradient.to(torch.promote_types(activation.dtype, torch.float32)))
            prediction.losses.append(own_loss)
            prediction.units.append(weigh(_unpadded(activation.detach(), site, context)) if weigh else 1.0)
            prediction.label_weights.append(getattr(member, "label_weight", 1.0))
        distances = self.own("distance")
        return prediction._replace(
            weight=None if loss is None else self._weight(activations, loss),
            distances=distances if any(distances) else (),
            seen=detached(seen) if any(self.own("update")) else (),
        )

    @torch.no_grad()
    def update(self, observations: Sequence[tuple[Tensor, Tensor | None, Tensor | None]]) -> None:
        """Give each predictor that keeps state its activation, labels and target."""
        for update, (activation, labels, target) in zip(self.own("update"), observations, strict=True):
            if update is not None and target is not None:
                update(activation, labels, target)

    def _weight(self, activations: Sequence[Tensor], loss: BatchLoss) -> Tensor | None:
        """Where no critic has run the loss, it is run on a fixed output."""
        for site, activation in zip(self.sites, activations, strict=True):
            if loss.weight is None and site.outputs:
                with torch.enable_grad():
                    rows = [fixed_rows(site, each, activation, Context(loss=loss)) for each in site.outputs]
                    loss.differentiate(site.outputs, rows)
        return loss.weight


def context_for(
    site: Site, activation: Tensor, labels: Any, inputs: SideInputs, loss: BatchLoss | None
) -> Context:
    return Context(labels, inputs, site.padding and site.padding.mask(inputs, activation), loss)


def _unpadded(activation: Tensor, site: Site, context: Context) -> Tensor:
    """Zero at the padding, with each sample's mean square that of its real positions."""
    if context.mask is None or site.per_token:
        return activation
    mask = context.mask.unsqueeze(-1)
    return (
        activation.where(mask, 0)
        * (mask.shape[1] / mask.sum(1, True, dtype=activation.dtype).clamp_min(1)).sqrt()
    )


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

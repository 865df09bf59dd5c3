"""The backward pre-hook at a cut in the user's own loop: it predicts, injects and fits the predictor."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from operator import is_
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call

from sg import torch_internals
from sg.errors import UsageError
from sg.injection.declared_loss import LossInPass
from sg.injection.injector import Gradients, Source
from sg.injection.loss_scale import Reading
from sg.injection.predictor_updates import keep_out_of_clipping
from sg.injection.transforms import depth, unwrapped
from sg.kernels import OneDNNProducts, has_large_products
from sg.predictors import Critic
from sg.predictors.cut_predictor import Prediction
from sg.predictors.rule import SyntheticGradient, mixed
from sg.predictors.side_inputs import SideInputs
from sg.trees import tensors_in

if TYPE_CHECKING:
    from sg.injection.cut import Cut


@dataclass
class PassSettings:
    """What the cuts of one forward pass share. The backward pass fills in `scale` before they fire."""

    labels: Any
    backprop_mix: float
    inputs: SideInputs
    scale: Reading = field(default_factory=Reading)
    loss: LossInPass | None = None
    """Set at the end of the forward pass, if `decouple` was given the loss."""


class _Fit(NamedTuple):
    """All that comes of one prediction and its targets."""

    synthetic: list[Tensor]
    error: Tensor
    parameter_gradients: Gradients
    agreement: Tensor | None
    observations: list[Any]


class PredictorHook(Source):
    """Runs the predictor in the backward pass, once, for both the stage's gradient and its own.

    The predictor's parameters are inputs of the injector's node. Their gradients therefore arrive like any
    others, which `zero_grad`, accumulation, `autograd.grad` and DistributedDataParallel all rely on.
    """

    def __init__(
        self,
        cut: "Cut",
        activations: Sequence[Tensor],
        settings: PassSettings,
        inputs: SideInputs,
        learns: bool = True,
    ) -> None:
        self.cut = cut
        self.settings, self.inputs, self.learns = settings, inputs, learns
        self.early: tuple[Prediction, Sequence[Tensor]] | None = None
        self.positions = cut.positions
        # Kept, since `functional_call` puts the module's own back before the backward pass.
        self.weights: dict[str, Tensor] = dict(cut.predictor.named_parameters())
        self.trained = [each for each in self.weights.values() if learns and each.requires_grad]
        self.parameters = [] if cut.own_optimizer else self.trained
        keep_out_of_clipping(self.parameters)
        self.transformed = any(map(depth, activations))
        self.activations = [activation.detach() for activation in activations]
        self.versions = [activation._version for activation in self.activations]
        self.device = activations[0].device.type
        self.bf16 = torch.is_autocast_enabled(self.device)
        self.bf16 = self.bf16 and torch.get_autocast_dtype(self.device) == torch.bfloat16

    def __call__(self, injector: nn.Module, grad_output: Gradients) -> Gradients | None:
        """The user's hooks see a tensor that has no predictor too."""
        given = dict(zip(self.positions, grad_output, strict=True))
        found = self._inject(tuple(given[position] for position in self.cut.positions))
        return found and tuple((given | dict(zip(self.cut.positions, found, strict=True))).values())

    def _inject(self, targets: Gradients) -> Gradients | None:
        if all(gradient is None for gradient in targets):
            return None
        cut, activations, scale = self.cut, self._take_activations(), self._take_scale()
        if isinstance(scale, Tensor):
            # Left on the device, unless Python has to decide by it.
            scale = scale.item() if cut.updates_itself else scale.to(activations[0].device)
        is_usable = isinstance(scale, Tensor) or bool(scale and math.isfinite(scale))
        if is_usable and self._may_replay(activations):
            fit = self._replayed_fit(
                activations, targets, torch.as_tensor(scale, dtype=torch.float64, device="cpu")
            )
        else:
            fit = self._fit(activations, targets, scale, is_usable)
        cut.last_error = fit.error
        if not cut.own_optimizer:
            self.parameter_gradients = fit.parameter_gradients
        if fit.agreement is not None:
            cut.note(fit.agreement)
        # An overflow in the next stage makes a GradScaler skip the loop's step, but not this one.
        if (
            is_usable
            and self.learns
            and cut.updates_itself
            and all(each.isfinite().all() for each in tensors_in(targets))
        ):
            if fit.observations:
                cut.predictor.update(fit.observations)
            if cut.own_optimizer and self.trained:
                size = abs(float(scale))
                gradients = [None if each is None else each / size for each in fit.parameter_gradients]
                cut.own_optimizer.step(self.trained, gradients)
        return mixed(fit.synthetic, targets, self.settings.backprop_mix)

    def _fit(
        self, activations: Sequence[Tensor], targets: Gradients, scale: Any, is_usable: bool = True
    ) -> _Fit:
        (prediction, parameters), self.early = self.early or self.predict(activations), None
        synthetic = SyntheticGradient.for_loss(prediction, scale)
        factor = (
            abs(scale) if prediction.weight is None else abs(scale) * prediction.weight * prediction.terms
        )
        error, gradients = synthetic.predictor_backward(targets, factor, parameters)
        agreement = torch.stack(synthetic.agreement(targets)) if is_usable else None
        return _Fit(synthetic.gradients, error, gradients, agreement, synthetic.observations(targets))

    def _may_replay(self, activations: Sequence[Tensor]) -> bool:
        cut, loss = self.cut, self.settings.loss
        is_fixed = loss is None or loss.is_fixed
        is_plain = not (self.early or self.transformed or cut.updates_itself or cut.readout)
        return is_plain and activations[0].is_cpu and is_fixed and not self._is_swapped(self.weights)

    def _replayed_fit(self, activations: Sequence[Tensor], targets: Gradients, scale: Tensor) -> _Fit:
        cut, settings, loss = self.cut, self.settings, self.settings.loss
        labels = settings.labels, settings.scale.counted_labels
        arguments = activations, targets, scale, labels, self.inputs, loss and loss.template
        key = self.bf16, cut.onednn, tuple(map(id, self.trained)), loss and (loss.objective, loss.shapes)
        return cut.calls.run(lambda: self._fit(activations, targets, scale), cut.predictor, arguments, key)

    def _is_swapped(self, weights: dict[str, Tensor]) -> bool:
        return not all(map(is_, weights.values(), self.cut.predictor.parameters()))

    def predict(self, activations: Sequence[Tensor]) -> tuple[Prediction, Sequence[Tensor]]:
        """The prediction, and the tensors that stand for the predictor's parameters in it."""
        predictor, parameters, weights = self.cut.predictor, self.trained, self.weights
        inputs = (activations, *self.cut.arguments(self.settings, self.inputs))
        if self.transformed:
            inputs, weights = unwrapped((inputs, weights))
            copies = dict(zip(self.weights.values(), weights.values(), strict=True))
            parameters = [copies[each].requires_grad_() for each in parameters]
        onednn = self.cut.onednn and not self.bf16 and has_large_products(predictor, activations)
        with (
            torch.set_grad_enabled(bool(self.trained)),
            torch.autocast(self.device, torch.bfloat16, enabled=self.bf16, cache_enabled=False),
            OneDNNProducts() if onednn else nullcontext(),
        ):
            swapped = self._is_swapped(weights)
            return functional_call(predictor, weights, inputs) if swapped else predictor(*inputs), parameters

    def _take_activations(self) -> list[Tensor]:
        """Lets go of them like autograd's own saved tensors, so that a loss kept for logging holds none."""
        activations = self.activations
        if [activation._version for activation in activations] != self.versions:
            raise UsageError(
                f"The activation at cut '{self.cut.name}' was overwritten, or freed by an earlier backward "
                "pass without retain_graph=True."
            )
        if not torch_internals.graph_may_be_retained():
            self.activations = []
        return activations

    def _take_scale(self) -> Tensor | float:
        scale = self.settings.scale.take()
        if scale is None:
            raise UsageError(
                f"A gradient reached cut '{self.cut.name}' but not the model's output as it was returned, "
                "so the loss's scale is unknown. Pass conditioned_on(y, loss_scale=...): 1 for a mean."
            )
        reading, predictor = self.settings.scale, self.cut.predictor
        if reading.wrong_labels and any(site.labelled for site in predictor.sites):
            raise UsageError(reading.wrong_labels)
        if reading.is_unknown and any(isinstance(each, Critic) for each in predictor.members):
            raise UsageError(
                f"The critic at cut '{self.cut.name}' would learn another loss than the loop's, which is "
                "none of the usual ones for the labels of conditioned_on. Pass it: decouple(..., loss=)."
            )
        return scale

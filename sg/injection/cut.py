"""One cut in the user's own loop: an injector whose gradients come from a predictor."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from sg import torch_internals
from sg.errors import UsageError
from sg.injection.injector import GradientInjector, Gradients, Source
from sg.injection.loss_scale import Reading
from sg.injection.skipped import Place
from sg.injection.transforms import depth, unwrapped
from sg.kernels import OneDNNProducts, has_large_products
from sg.predictors.cut_predictor import CutPredictor
from sg.predictors.rule import SyntheticGradient
from sg.trees import tensors_in


@dataclass
class PassSettings:
    """What the cuts of one forward pass share. The backward pass fills in `scale` before they fire."""

    labels: Any
    backprop_mix: float
    scale: Reading = field(default_factory=Reading)


@dataclass
class Pass:
    """One forward pass through the whole model, while it lasts."""

    settings: PassSettings
    inputs: list[Tensor]
    nodes: dict[Any, str] = field(default_factory=dict)
    activations: dict[str, list[Tensor]] = field(default_factory=dict)
    stand_ins: dict[Place, tuple[Tensor, int]] = field(default_factory=dict)
    """The tensors that a skipped cut may need, each with its version."""


class Cut(nn.Module):
    def __init__(self, name: str, positions: Sequence[int], predictor: CutPredictor, onednn: bool) -> None:
        super().__init__()
        self.name = name
        self.positions = tuple(positions)
        self.injector = GradientInjector(name)
        self.predictor = predictor
        self.onednn = onednn
        self.last_error: Tensor | None = None

    def forward(self, value: Any, current: Pass) -> Any:
        if self.name in current.activations:
            raise UsageError(f"The module before cut '{self.name}' ran twice in one forward pass.")
        tensors = tensors_in(value)
        differentiable = {position for position, tensor in enumerate(tensors) if tensor.requires_grad}
        if not differentiable <= set(self.positions) or len(tensors) <= self.positions[-1]:
            raise UsageError(
                f"Other tensors cross cut '{self.name}' than did for the example. Give decouple() an example "
                "with the arguments that training uses."
            )
        activations = [tensors[position] for position in self.positions]
        current.activations[self.name] = activations
        if not torch.is_grad_enabled():
            return value
        # What a checkpoint recomputes lacks the labels, and needs them only if it is differentiated.
        if torch_internals.running_node() is None:
            self.predictor.aligned(activations, current.settings.labels)
        self.injector.training = True
        injected = self.injector(value, _PredictorHook(self, activations, current.settings))
        current.nodes[tensors_in(injected)[self.positions[0]].grad_fn] = self.name
        return injected

    def attach_to(self, activation: Tensor, settings: PassSettings) -> None:
        """Inject at a tensor whose graph is already built. The predictor gets no gradient from it."""
        self.predictor.aligned([activation], settings.labels)
        source, index = _PredictorHook(self, [activation], settings, learns=False), activation.output_nr
        like = [activation.detach()]

        def inject(grad_outputs: Gradients) -> Gradients:
            (gradient,) = self.injector.run_hooks(like, (grad_outputs[index],), source, [0])
            gradient = None if gradient is None else gradient.to(like[0].dtype)
            return (*grad_outputs[:index], gradient, *grad_outputs[index + 1 :])

        assert activation.grad_fn is not None
        activation.grad_fn.register_prehook(inject)


class _PredictorHook(Source):
    """Runs the predictor in the backward pass, once, for both the stage's gradient and its own.

    The predictor's parameters are inputs of the injector's node. Their gradients therefore arrive like any
    others, which `zero_grad`, accumulation, `autograd.grad` and DistributedDataParallel all rely on.
    """

    def __init__(
        self, cut: Cut, activations: Sequence[Tensor], settings: PassSettings, learns: bool = True
    ) -> None:
        self.cut = cut
        self.settings = settings
        self.positions = cut.positions
        # Kept, since `functional_call` puts the module's own back before the backward pass.
        self.weights: dict[str, Tensor] = dict(cut.predictor.named_parameters())
        self.parameters = [each for each in self.weights.values() if learns and each.requires_grad]
        self.transformed = any(map(depth, activations))
        self.activations = [activation.detach() for activation in activations]
        self.versions = [activation._version for activation in self.activations]
        self.device = activations[0].device.type
        self.bf16 = torch.is_autocast_enabled(self.device)
        self.bf16 = self.bf16 and torch.get_autocast_dtype(self.device) == torch.bfloat16

    def __call__(self, injector: nn.Module, grad_output: Gradients) -> Gradients | None:
        if all(gradient is None for gradient in grad_output):
            return None
        activations, scale = self._take_activations(), self._take_scale()
        predictor, inputs, parameters = (
            self.cut.predictor,
            (activations, self.settings.labels),
            self.parameters,
        )
        weights = self.weights
        if self.transformed:
            inputs, weights = unwrapped((inputs, weights))
            copies = dict(zip(self.weights.values(), weights.values(), strict=True))
            parameters = [copies[each].requires_grad_() for each in parameters]
        onednn = self.cut.onednn and not self.bf16 and has_large_products(predictor, activations)
        with (
            torch.set_grad_enabled(bool(self.parameters)),
            torch.autocast(self.device, torch.bfloat16, enabled=self.bf16, cache_enabled=False),
            OneDNNProducts() if onednn else nullcontext(),
        ):
            swapped = not all(map(is_, weights.values(), predictor.parameters()))
            prediction = functional_call(predictor, weights, inputs) if swapped else predictor(*inputs)
        synthetic = SyntheticGradient.for_loss(prediction, scale)
        self.cut.last_error, self.parameter_gradients = synthetic.predictor_backward(
            grad_output, abs(scale), parameters
        )
        return synthetic.mix(injector, grad_output, self.settings.backprop_mix)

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

    def _take_scale(self) -> float:
        scale = self.settings.scale.take()
        if scale is None:
            raise UsageError(
                f"A gradient reached cut '{self.cut.name}' but not the model's output as it was returned, "
                "so the loss's scale is unknown. Pass conditioned_on(y, loss_scale=...): 1 for a mean."
            )
        if self.settings.scale.labels_are_early and any(site.labelled for site in self.cut.predictor.sites):
            raise UsageError(
                "The loss predicts each next token, but conditioned_on was given the current ones. "
                "Use conditioned_on(labels[:, 1:])."
            )
        return scale

"""One cut in the user's own loop: an injector whose gradients come from a predictor."""

import math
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
from sg.injection.declared_loss import LossFor
from sg.injection.injector import GradientInjector, Gradients, Source
from sg.injection.loss_scale import Reading
from sg.injection.predictor_updates import OwnOptimizer, keep_out_of_clipping
from sg.injection.skipped import Place
from sg.injection.transforms import depth, unwrapped
from sg.kernels import OneDNNProducts, has_large_products
from sg.partition.crossings import Crossing
from sg.predictors import Critic
from sg.predictors.cut_predictor import CutPredictor, Prediction
from sg.predictors.head import Head
from sg.predictors.monitor import WINDOW, Monitor
from sg.predictors.objective import BatchLoss
from sg.predictors.regressor import Regressor
from sg.predictors.rule import SyntheticGradient
from sg.predictors.side_inputs import SideInputs, passed_along
from sg.trees import tensors_in


@dataclass
class PassSettings:
    """What the cuts of one forward pass share. The backward pass fills in `scale` before they fire."""

    labels: Any
    backprop_mix: float
    inputs: SideInputs
    scale: Reading = field(default_factory=Reading)
    loss_for: LossFor | None = None
    """Set at the end of the forward pass, if `decouple` was given the loss."""


@dataclass
class Pass:
    """One forward pass through the whole model, while it lasts."""

    settings: PassSettings
    inputs: list[Tensor]
    nodes: dict[Any, str] = field(default_factory=dict)
    activations: dict[str, list[Tensor]] = field(default_factory=dict)
    stand_ins: dict[Place, tuple[Tensor, int]] = field(default_factory=dict)
    """The tensors that a skipped cut may need, each with its version."""
    hooks: list["_PredictorHook"] = field(default_factory=list)
    inputs_at: dict[str, SideInputs] = field(default_factory=dict)


class Cut(nn.Module):
    # These defaults also serve a cut that 0.1.0 pickled.
    unused: tuple[int, ...] = ()
    """The positions of tensors that require a gradient but that no output depends on."""
    ties: tuple[Crossing, ...] = ()
    """The frozen parameters that both sides use."""
    readout: tuple[Tensor, ...] = ()
    """The model's own, if a head shares it. In a tuple, so that it is no parameter of the cut."""

    def __init__(self, name: str, positions: Sequence[int], predictor: CutPredictor, onednn: bool) -> None:
        super().__init__()
        self.name = name
        self.positions = tuple(positions)
        self.injector = GradientInjector(name)
        self.predictor = predictor
        self.onednn = onednn
        self.last_error: Tensor | None = None
        self.agreements: list[Tensor] = []
        """The cosine and the norm ratio for each of the latest targets."""
        self.monitor = Monitor()
        make, schedule = predictor.own("optimizer")[0], predictor.own("lr_schedule")[0]
        if schedule and not make:
            raise UsageError("In your own loop, a predictor's lr_schedule needs its own optimizer too.")
        self.own_optimizer = make and OwnOptimizer(make(list(predictor.parameters())), schedule)

    def __setstate__(self, state: dict[str, Any]) -> None:
        added = {} if "monitor" in state else {"agreements": [], "monitor": Monitor(), "own_optimizer": None}
        super().__setstate__(added | state)

    @property
    def updates_itself(self) -> bool:
        """Whether a backward pass changes its predictor."""
        return bool(self.own_optimizer) or any(self.predictor.own("update"))

    def side_inputs(self, value: Any, settings: PassSettings) -> SideInputs:
        return {**settings.inputs, **passed_along(value, (*self.positions, *self.unused))}

    def arguments(
        self, settings: PassSettings, inputs: SideInputs
    ) -> tuple[Any, SideInputs, BatchLoss | None]:
        """What the predictors take after the activations."""
        for head in self.predictor.modules() if self.readout else ():
            if isinstance(head, Head) and head.shares_readout:
                head.register_buffer("readout", self.readout[0].detach(), persistent=False)
        outputs = [each for site in self.predictor.sites for each in site.outputs]
        labels, counted = settings.labels, settings.scale.counted_labels
        if counted is not None and all(
            isinstance(each, Critic | Regressor) for each in self.predictor.members
        ):
            labels = counted
        return labels, inputs, settings.loss_for and settings.loss_for(outputs)

    def note(self, cosine: Tensor, ratio: Tensor) -> None:
        """They are read a window at a time, since reading makes a GPU's host wait."""
        if len(self.agreements) == WINDOW:
            self.monitor.observe(self.name, *self.recent_agreement())
            self.agreements = []
        self.agreements.append(torch.stack([cosine, ratio]))

    def recent_agreement(self) -> tuple[list[float], list[float]]:
        cosines, ratios = torch.stack(self.agreements).T
        return (cosines * ratios.sign()).tolist(), ratios.abs().tolist()

    def forward(self, value: Any, current: Pass) -> Any:
        if self.name in current.activations:
            raise UsageError(f"The module before cut '{self.name}' ran twice in one forward pass.")
        tensors = tensors_in(value)
        differentiable = {position for position, tensor in enumerate(tensors) if tensor.requires_grad}
        if not differentiable <= {*self.positions, *self.unused} or len(tensors) <= self.positions[-1]:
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
        unused = [position for position in self.unused if position in differentiable]
        current.hooks.append(
            _PredictorHook(self, activations, current.settings, self.side_inputs(value, current.settings))
        )
        current.hooks[-1].positions = sorted((*self.positions, *unused))
        injected = self.injector(value, current.hooks[-1])
        current.nodes[tensors_in(injected)[self.positions[0]].grad_fn] = self.name
        return injected

    def attach_to(self, activation: Tensor, settings: PassSettings) -> None:
        """Inject at a tensor whose graph is already built. The predictor gets no gradient from it."""
        self.predictor.aligned([activation], settings.labels)
        source, index = (
            _PredictorHook(self, [activation], settings, settings.inputs, learns=False),
            activation.output_nr,
        )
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
        self,
        cut: Cut,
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
        mixed = self._inject(injector, tuple(given[position] for position in self.cut.positions))
        return mixed and tuple((given | dict(zip(self.cut.positions, mixed, strict=True))).values())

    def _inject(self, injector: nn.Module, grad_output: Gradients) -> Gradients | None:
        if all(gradient is None for gradient in grad_output):
            return None
        activations, scale = self._take_activations(), self._take_scale()
        (prediction, parameters), self.early = self.early or self.predict(activations), None
        cut = self.cut
        if isinstance(scale, Tensor):
            # Left on the device, unless Python has to decide by it.
            is_needed = cut.updates_itself or prediction.weight is None
            scale = scale.item() if is_needed else scale.to(activations[0].device)
        synthetic = SyntheticGradient.for_loss(prediction, scale)
        size: Any = abs(scale)
        factor = size if prediction.weight is None else size * prediction.weight * prediction.terms
        cut.last_error, gradients = synthetic.predictor_backward(grad_output, factor, parameters)
        if not cut.own_optimizer:
            self.parameter_gradients = gradients
        if isinstance(scale, Tensor) or (scale and math.isfinite(scale)):
            cut.note(*synthetic.agreement(grad_output))
            # An overflow in the next stage makes a GradScaler skip the loop's step, but not this one.
            if (
                self.learns
                and cut.updates_itself
                and all(each.isfinite().all() for each in tensors_in(grad_output))
            ):
                if observations := synthetic.observations(grad_output):
                    cut.predictor.update(observations)
                if cut.own_optimizer and parameters:
                    cut.own_optimizer.step(
                        parameters, [None if each is None else each / size for each in gradients]
                    )
        return synthetic.mix(injector, grad_output, self.settings.backprop_mix)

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
            swapped = not all(map(is_, weights.values(), predictor.parameters()))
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

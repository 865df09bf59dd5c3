"""One cut in the user's own loop: an injector whose gradients come from a predictor."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from sg import torch_internals
from sg.errors import UsageError
from sg.injection.injector import GradientInjector, Gradients
from sg.injection.predictor_hook import PassSettings, PredictorHook
from sg.injection.predictor_updates import OwnOptimizer
from sg.injection.skipped import Place
from sg.partition.crossings import Crossing
from sg.predictors import Critic
from sg.predictors.cut_predictor import CutPredictor
from sg.predictors.head import Head
from sg.predictors.monitor import WINDOW, Monitor
from sg.predictors.objective import BatchLoss
from sg.predictors.regressor import Regressor
from sg.predictors.side_inputs import SideInputs, passed_along
from sg.replay.module_calls import ModuleCalls
from sg.trees import tensors_in


@dataclass
class Pass:
    """One forward pass through the whole model, while it lasts."""

    settings: PassSettings
    inputs: list[Tensor]
    nodes: dict[Any, str] = field(default_factory=dict)
    activations: dict[str, list[Tensor]] = field(default_factory=dict)
    stand_ins: dict[Place, tuple[Tensor, int]] = field(default_factory=dict)
    """The tensors that a skipped cut may need, each with its version."""
    hooks: list[PredictorHook] = field(default_factory=list)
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
        self.monitor, self.calls = Monitor(), ModuleCalls()
        make, schedule = predictor.own("optimizer")[0], predictor.own("lr_schedule")[0]
        if schedule and not make:
            raise UsageError("In your own loop, a predictor's lr_schedule needs its own optimizer too.")
        self.own_optimizer = make and OwnOptimizer(make(list(predictor.parameters())), schedule)

    def __setstate__(self, state: dict[str, Any]) -> None:
        added = {} if "monitor" in state else {"agreements": [], "monitor": Monitor(), "own_optimizer": None}
        super().__setstate__({"calls": ModuleCalls()} | added | state)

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
        return labels, inputs, None if settings.loss is None else settings.loss.for_heads(outputs)

    def note(self, agreement: Tensor) -> None:
        """They are read a window at a time, since reading makes a GPU's host wait."""
        if len(self.agreements) == WINDOW:
            self.monitor.observe(self.name, *self.recent_agreement())
            self.agreements = []
        self.agreements.append(agreement)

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
            PredictorHook(self, activations, current.settings, self.side_inputs(value, current.settings))
        )
        current.hooks[-1].positions = sorted((*self.positions, *unused))
        injected = self.injector(value, current.hooks[-1])
        current.nodes[tensors_in(injected)[self.positions[0]].grad_fn] = self.name
        return injected

    def attach_to(self, activation: Tensor, settings: PassSettings) -> None:
        """Inject at a tensor whose graph is already built. The predictor gets no gradient from it."""
        self.predictor.aligned([activation], settings.labels)
        source, index = (
            PredictorHook(self, [activation], settings, settings.inputs, learns=False),
            activation.output_nr,
        )
        like = [activation.detach()]

        def inject(grad_outputs: Gradients) -> Gradients:
            (gradient,) = self.injector.run_hooks(like, (grad_outputs[index],), source, [0])
            gradient = None if gradient is None else gradient.to(like[0].dtype)
            return (*grad_outputs[:index], gradient, *grad_outputs[index + 1 :])

        assert activation.grad_fn is not None
        activation.grad_fn.register_prehook(inject)

"""One piece of the model, cut off from the others."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from sg.injection.injector import GradientInjector, Hook
from sg.losses import Loss, task_loss
from sg.partition.ownership import stage_name
from sg.partition.paused import RESUME
from sg.partition.submodel import Submodel
from sg.predictors import Site
from sg.predictors.side_inputs import SideInputs, named_inputs, passed_along
from sg.python_state.reach import Unwatched
from sg.stages.injection import Gradients, inject
from sg.stages.part import Part
from sg.stages.stand_in_loss import StandInLoss
from sg.trees import map_tensors


class Tape(NamedTuple):
    """One forward pass, for its backward pass."""

    inputs: list[Tensor]
    """Where the gradient for the stage before is read."""
    outputs: list[Tensor]
    """The tensors that carry a gradient over the cut; on the last stage, the loss."""
    value: Any
    labels: Any
    at_cut: list[Tensor]
    """What the cut's injector sees: its module's differentiable outputs, then the tensors that skip it."""


class StageGradients(NamedTuple):
    parameters: Gradients
    inputs: Gradients
    """For the stage before."""
    injected: Gradients
    """What left the injector."""


@dataclass(eq=False)
class Stage(Unwatched):
    submodel: Submodel
    part: Part
    """Trains the submodel and, in the last stage, a loss's own parameters."""
    loss: Loss
    loss_scale: float = 1.0
    """The loss over its batch mean, for the example. It serves where there is no `stand_in`."""
    stand_in: StandInLoss | None = None
    """The loss, as this stage's heads run it. None where they use the default loss of the labels."""
    argument_names: Sequence[str] = ()
    is_double: bool = False
    helpers: dict[str, Part] = field(default_factory=dict)
    on_add: Callable[[nn.Module], None] | None = None
    """Takes away the memory of a helper that runs on another rank."""
    injector: GradientInjector = field(init=False)
    """At the cut that ends this stage. The last stage's is never used."""

    forward_passes = 0

    def __post_init__(self) -> None:
        self.index, self.module = self.submodel.index, self.submodel.module
        boundary = self.submodel.after
        self.cut = None if boundary is None else boundary.cut
        """The name of the cut that ends this stage; None for the last."""
        self.sites: Sequence[Site] = [] if boundary is None else list(boundary.sites.values())
        self.injector = GradientInjector(str(self.cut))

    @property
    def name(self) -> str:
        return stage_name(self.index, self.cut)

    @property
    def is_last(self) -> bool:
        return self.cut is None

    @property
    def parts(self) -> list[Part]:
        return [self.part, *self.helpers.values()]

    def add(self, name: str, module: nn.Module, rate_factor: float = 1.0, **own: Any) -> Part:
        """Give the stage a module to train beside the model. It is scheduled and saved with the stage.

        It may have its `own` `optimizer` and `lr_schedule`.
        """
        if self.is_double:
            module.double()
        self.helpers[name] = Part(
            f"{self.index}/{name}", module, self.part.device, self.part.settings, rate_factor, **own
        )
        if self.on_add is not None:
            self.on_add(module)
        return self.helpers[name]

    def forward(
        self, batch: int, value: Any, labels: Any, *, input_gradient: bool, stash: bool = False
    ) -> Tape:
        """The stage on `value`, which it leaves as it is."""
        self.forward_passes += 1
        finish = partial(task_loss, self.loss, labels=labels)
        found = self.part.call(batch, self.submodel.run, value, finish, input_gradient, stash=stash)
        return Tape(found.inputs, found.roots, found.value, labels, found.at_cut)

    def backward(
        self,
        batch: int,
        tape: Tape,
        gradient: Gradients | None = None,
        source: Hook | None = None,
        retain_graph: bool = False,
    ) -> StageGradients:
        """Backpropagate the loss or, through the injector, `gradient`. Nothing is updated.

        `source` is a backward pre-hook that comes ahead of the user's, and lines up with `tape.outputs`.
        """
        outputs = tape.outputs
        if not self.is_last:
            outputs, gradient = inject(
                self.injector, self.part, batch, outputs, tape.at_cut, gradient, source
            )
        found = self.part.gradients(batch, outputs, gradient, tape.inputs, retain_graph)
        return StageGradients(*found, gradient or ())

    def side_inputs(self, value: Any) -> SideInputs:
        """For the predictors, from the activation that this stage passes on."""
        if type(value) is dict and RESUME in value:
            return named_inputs(self.argument_names, value["inputs"])
        return {} if self.submodel.after is None else passed_along(value, self.submodel.after.sites)

    def scale(self, labels: Any) -> float:
        """The factor between the loss and what a prediction already counts."""
        return self.loss_scale if self.stand_in is None else 1.0

    def task_loss(self, output: Any, labels: Any) -> Tensor:
        return task_loss(self.loss, output, labels)

    def moved(self, value: Any, copy: bool = False) -> Any:
        device = self.part.device

        def move(tensor: Tensor) -> Tensor:
            # The GPU would read pinned memory only later, when a loader may have refilled it.
            return tensor.to(device, non_blocking=device.type == "cuda" and not tensor.is_pinned(), copy=copy)

        return map_tensors(move, value)

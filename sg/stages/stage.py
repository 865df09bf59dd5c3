"""One piece of the model, cut off from the others."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from sg.errors import UsageError
from sg.injection.injector import GradientInjector, Hook
from sg.losses import Loss, default_loss
from sg.predictors import Site
from sg.stages.injection import Gradients, inject
from sg.stages.part import Part
from sg.stages.summed_loss import SummedLoss
from sg.trees import TensorSlots, call_with, map_tensors, tensors_in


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
class Stage:
    index: int
    cut: str | None
    """The name of the cut that ends this stage; None for the last."""
    part: Part
    loss: Loss
    entries: Sequence[int] = ()
    exits: Sequence[int] = ()
    """Positions, among the tensors that the stage takes and gives, of those that carry gradients."""
    sites: Sequence[Site] = ()
    overwrites_input: bool = False
    outputs_weights: bool = False
    """Whether an output is a view of a weight or buffer, which the next step would change under a reader."""
    loss_scale: float = 1.0
    """The loss over its batch mean, for the example."""
    summed: SummedLoss | None = None
    is_double: bool = False
    helpers: dict[str, Part] = field(default_factory=dict)
    injector: GradientInjector = field(init=False)
    """At the cut that ends this stage. The last stage's is never used."""

    def __post_init__(self) -> None:
        self.injector = GradientInjector(str(self.cut))

    @property
    def name(self) -> str:
        return f"stage {self.index} ({'last' if self.cut is None else f'up to {self.cut}'})"

    @property
    def is_last(self) -> bool:
        return self.cut is None

    @property
    def parts(self) -> list[Part]:
        return [self.part, *self.helpers.values()]

    def add(self, name: str, module: nn.Module, rate_factor: float = 1.0) -> Part:
        """Give the stage a module to train beside the model. It is scheduled and saved with the stage."""
        if self.is_double:
            module.double()
        self.helpers[name] = Part(
            f"{self.index}/{name}", module, self.part.device, self.part.settings, rate_factor
        )
        return self.helpers[name]

    def forward(
        self, batch: int, value: Any, labels: Any, *, input_gradient: bool, stash: bool = False
    ) -> Tape:
        """The stage on `value`, which it leaves as it is."""
        inputs = []
        if input_gradient and self.entries:
            slots = TensorSlots(value, self.entries)
            inputs = [tensor.detach().requires_grad_() for tensor in slots.tensors]
            value = slots.fill(inputs)
        if self.overwrites_input:
            value = map_tensors(Tensor.clone, value)
        versions = [(tensor, tensor._version) for tensor in tensors_in(value) if not self.overwrites_input]
        output, loss = self.part.call(batch, self._run, value, labels, stash=stash)
        if any(tensor._version != version for tensor, version in versions):
            raise UsageError("It overwrote its input, which it did not do for the example.")
        if self.outputs_weights:
            output = map_tensors(Tensor.clone, output)
        if loss is not None:
            return Tape(inputs, [loss], output, labels, [])
        return Tape(inputs, self._exits(output), output, labels, TensorSlots.differentiable(output).tensors)

    def backward(
        self, batch: int, tape: Tape, gradient: Gradients | None = None, source: Hook | None = None
    ) -> StageGradients:
        """Backpropagate the loss or, through the injector, `gradient`. Nothing is updated.

        `source` is a backward pre-hook that comes ahead of the user's, and lines up with `tape.outputs`.
        """
        outputs = tape.outputs
        if not self.is_last:
            outputs, gradient = inject(
                self.injector, self.part, batch, outputs, tape.at_cut, gradient, source
            )
        return StageGradients(*self.part.gradients(batch, outputs, gradient, tape.inputs), gradient or ())

    def scale(self, labels: Any) -> Tensor | float:
        """The loss over its batch mean, for a batch with these labels."""
        return self.loss_scale if self.summed is None else self.summed.scale(labels)

    def task_loss(self, output: Any, labels: Any) -> Tensor:
        """A user's loss gets labels of its own to overwrite, since other stages read them too."""
        return self.loss(output, labels if self.loss is default_loss else map_tensors(Tensor.clone, labels))

    def moved(self, value: Any, copy: bool = False) -> Any:
        device = self.part.device

        def move(tensor: Tensor) -> Tensor:
            # The GPU would read pinned memory only later, when a loader may have refilled it.
            return tensor.to(device, non_blocking=device.type == "cuda" and not tensor.is_pinned(), copy=copy)

        return map_tensors(move, value)

    def run_module(self, value: Any) -> Any:
        return self.part.module(value) if self.index else call_with(self.part.module, value)

    def _run(self, value: Any, labels: Any) -> tuple[Any, Tensor | None]:
        output = self.run_module(value)
        return output, self.task_loss(output, labels) if self.is_last else None

    def _exits(self, output: Any) -> list[Tensor]:
        tensors = tensors_in(output)
        return [tensors[position] for position in self.exits]

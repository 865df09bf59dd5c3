"""What a method is made of: a plan of operations, and a worker for each stage that carries them out."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sg.losses import reported
from sg.stages.injection import Gradients as Gradients
from sg.stages.schedule import BATCH, Op, Plan, PlanContext
from sg.stages.stage import Stage, Tape
from sg.trees import detached

Result = dict[str, Any]
"""An operation's messages by kind, and under "metrics" a dict of scalar tensors."""


class Method:
    """A learning rule. It knows nothing of threads, streams or ranks."""

    runs_freely = False
    """Whether its plan can leave out the stages that `PlanContext.active` marks as busy."""
    end_to_end = False
    """Whether every stage gets the true gradient before its next batch. Stages may then share weights."""
    has_heads = False
    """Whether its early stages may run the loss on an output of their own."""
    refresh = 1
    """Every so many steps, heads get a new copy of a shared readout and of the loss's parameters."""

    def workers(self, stages: Sequence[Stage], example: tuple[Any, Any]) -> list["Worker"]:
        return [Worker(stage) for stage in stages]

    def plan(self, context: PlanContext) -> Plan:
        """One batch's operations, in an order in which they could run. It must be a pure function."""
        raise NotImplementedError


class Worker:
    """One stage's operations. As it stands, it backpropagates the gradient that it is sent.

    An operation takes the batch's number, the op's `args`, and a keyword for each message that it reads.
    It never changes a message in place. A message that outlives its tick, like `memory`, holds only plain
    containers and tensors, since checkpoints save it.
    """

    sends_gradient = True
    estimate: Callable[[Sequence[Tensor], Any, Any], Sequence[Tensor]] | None = None
    """For diagnostics: the gradient that the worker would use, from activations, labels and side inputs."""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self.memory: dict[str, Any] = {}

    def forward(self, step: int, stash: bool = False, **message: Any) -> Result:
        """`message` is the batch or the activation, as (value, labels)."""
        ((value, labels),) = message.values()
        tape = self.stage.forward(step, value, labels, input_gradient=self.sends_gradient, stash=stash)
        result: Result = {"tape": tape, "activation": (detached(tape.value), labels)}
        if self.stage.is_last:
            result["metrics"] = {"loss": reported(tape.outputs[0], labels)}
        return result

    def backward(self, step: int, tape: Tape, gradient: Gradients | None = None) -> Result:
        """Update the stage from `gradient` or, on the last stage, from the loss."""
        found = self.stage.backward(step, tape, gradient)
        self.stage.part.learner.apply(found.parameters)
        return {"gradient": found.inputs}

    def train(self, step: int, **message: Any) -> Result:
        result = self.forward(step, **message)
        return merged(result, self.backward(step, result["tape"]))

    def forward_no_grad(self, step: int, **message: Any) -> Result:
        """The forward pass alone."""
        with torch.no_grad():
            return self.forward(step, **message)

    def gauges(self) -> dict[str, float]:
        """Figures that hold now, such as a curriculum's level. Unlike metrics, they are never averaged."""
        return {}


def merged(first: Result, second: Result) -> Result:
    return {**first, **second, "metrics": {**first.get("metrics", {}), **second.get("metrics", {})}}


def forward_op(
    context: PlanContext, stage: int, name: str, *writes: tuple[str, int], args: tuple[Any, ...] = ()
) -> Op:
    """An operation that takes the stage's input and, unless the stage is last, passes its activation on."""
    onward = (("activation", stage + 1),) if stage + 1 < context.stages else ()
    return Op(stage, name, ("activation" if stage else BATCH,), (*onward, *writes), args=args)


def to_previous(stage: int, *kinds: str) -> tuple[tuple[str, int], ...]:
    return tuple((kind, stage - 1) for kind in kinds) if stage else ()


def locked_plan(context: PlanContext, backward: str = "backward", args: tuple[Any, ...] = ()) -> Plan:
    """Every stage forward, then every stage backward, each waiting for the gradient of the next."""
    early, last = range(context.stages - 1), context.stages - 1
    return (
        *(forward_op(context, stage, "forward", ("tape", stage)) for stage in early),
        forward_op(context, last, "train", *to_previous(last, "gradient")),
        *(
            Op(stage, backward, ("tape", "gradient"), to_previous(stage, "gradient"), args=args)
            for stage in early[::-1]
        ),
    )

"""What workers with a head have in common: the user's loss, and read-only copies of the weights it needs."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from sg.errors import UsageError
from sg.methods.base import Result, Worker
from sg.methods.replay import ReplayingWorker
from sg.predictors.head import Head
from sg.predictors.objective import BatchLoss
from sg.predictors.side_inputs import SideInputs
from sg.stages.schedule import Op, Plan, PlanContext
from sg.stages.stage import Stage
from sg.trees import tensors_in


class HeadWorker(ReplayingWorker):
    """The last stage sends the others its readout, if their heads share it, and what else the loss reads.

    That is the loss's parameters, and the latest value of a scalar in the output, such as a temperature.
    """

    def __init__(self, stage: Stage, buffer: int) -> None:
        super().__init__(stage, buffer)
        # Held here too, so that the guard knows that this stage reads the loss.
        self.stand_in = stage.stand_in
        self.sharing_heads: list[Head] = []
        self.loss_weights: list[Tensor] = []
        self.sent: list[Tensor] = []
        self.scales: dict[int, Tensor] = {}
        """In the last stage: the example's value of each scalar to send, by its position in the output."""

    def hold_copies(self, helper: nn.Module) -> None:
        """As buffers of `helper`, so that they are saved and moved with it. Call this after `stage.add`."""
        self.sharing_heads = [
            each for each in helper.modules() if isinstance(each, Head) and each.shares_readout
        ]
        read = [*self.stand_in.objective.weights, *self.stand_in.scales.values()] if self.stand_in else []
        for index, weight in enumerate(read):
            self.loss_weights.append(weight.detach().clone())
            helper.register_buffer(f"loss_weight_{index}", self.loss_weights[-1])

    def loss_on(self, labels: Any, inputs: SideInputs) -> BatchLoss | None:
        return None if self.stand_in is None else self.stand_in.on(labels, inputs, self.loss_weights)

    def forward(self, step: int, stash: bool = False, **message: Any) -> Result:
        result = super().forward(step, stash, **message)
        for latest, position in zip(self._latest_scales(), self.scales, strict=True):
            latest.copy_(tensors_in(result["tape"].value)[position].detach())
        return result

    def _latest_scales(self) -> list[Tensor]:
        if self.scales and "scales" not in self.memory:
            self.memory["scales"] = self.stage.moved([each.clone() for each in self.scales.values()])
        return self.memory.get("scales", [])

    def send_readout(self, step: int) -> Result:
        return {"readout": [each.detach().clone() for each in (*self.sent, *self._latest_scales())]}

    def load_readout(self, step: int, readout: Sequence[Tensor]) -> Result:
        for copy, weight in zip(reversed(self.loss_weights), reversed(readout), strict=False):
            copy.copy_(weight)
        for head in self.sharing_heads if len(readout) > len(self.loss_weights) else ():
            head.readout.copy_(readout[0])
        return {}


def connect_heads(workers: Sequence[Worker]) -> tuple[int, ...]:
    """Tell the last worker what to send, and return the stages that need it."""
    last, early = workers[-1], [each for each in workers[:-1] if isinstance(each, HeadWorker)]
    sharing = [each.stage for each in early if each.sharing_heads]
    sent = [_readout(sharing[0], last.stage)] if sharing else []
    sent = [each for each in sent if each.requires_grad]
    # Frozen ones too, since a reader matches them with its copies by position.
    sent += next((each.stand_in.objective.weights for each in early if each.stand_in), [])
    scales = next((each.stand_in.scales for each in early if each.stand_in), {})
    if not ((scales or any(each.requires_grad for each in sent)) and isinstance(last, HeadWorker)):
        return ()
    last.sent, last.scales = sent, scales
    return tuple(each.stage.index for each in early if each.sharing_heads or each.loss_weights)


def _readout(reader: Stage, last: Stage) -> Tensor:
    """The parameter itself, which stays current when it is moved or given new data."""
    found = next(site.readout for site in reader.sites if site.readout is not None)
    for parameter in last.part.module.parameters():
        if parameter.is_set_to(found):
            return parameter
    if any(each.is_set_to(found) for each in last.submodel.weights):
        raise UsageError("share_readout needs the model's output layer in the last stage.")
    return found  # frozen, as a tied one is


def copy_plan(context: PlanContext, readers: Sequence[int], refresh: int) -> Plan:
    if not readers or context.batch % refresh != refresh - 1:
        return ()
    last = context.stages - 1
    return (
        Op(last, "send_readout", writes=tuple(("readout", stage) for stage in readers)),
        # Late by the pipeline's depth too, so that no stage waits for the copy.
        *(Op(stage, "load_readout", ("readout",), lag=context.delay * (last - stage)) for stage in readers),
    )

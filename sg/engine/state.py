"""An engine's stages and messages as plain containers and tensors."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from sg.engine.job import Messages
from sg.methods.base import Worker
from sg.partition.paused import portable
from sg.stages.stage import Stage
from sg.trees import map_tensors


def stage_state(worker: Worker, mailbox: Messages) -> dict[str, Any]:
    """All that belongs to one stage, apart from its share of the model."""
    stage, loss = worker.stage, _loss_module(worker.stage)
    return {
        "helpers": {name: part.module.state_dict() for name, part in stage.helpers.items()},
        "optimizers": [part.learner.state_dict() for part in stage.parts],
        "loss": {} if loss is None else loss.state_dict(),
        "loss_scale": stage.loss_scale,
        "memory": portable(worker.memory),
        "mailbox": {
            (kind, batch): portable(each) for (kind, to, batch), each in mailbox.items() if to == stage.index
        },
    }


def drop_moments(stage: Stage) -> None:
    """Makes room for those that are about to be read."""
    for learner in (part.learner for part in stage.parts):
        learner.load_state_dict({**learner.state_dict(), "state": {}})


def _loss_module(stage: Stage) -> nn.Module | None:
    """The loss, if this stage trains parameters of it."""
    return stage.loss if isinstance(stage.loss, nn.Module) and stage.part.module is not stage.module else None


def load_stages(workers: Sequence[Worker], states: Sequence[dict[str, Any]], copy: bool = True) -> Messages:
    """Load each stage's state, and return the messages in flight. Without `copy` it keeps the tensors."""
    mailbox: Messages = {}
    for worker, state in zip(workers, states, strict=True):
        stage, loss = worker.stage, _loss_module(worker.stage)
        for name, part in stage.helpers.items():
            part.module.load_state_dict(state["helpers"][name])
        for part, moments in zip(stage.parts, state["optimizers"], strict=True):
            part.learner.load_state_dict(map_tensors(Tensor.clone, moments) if copy else moments)
        if loss is not None and state.get("loss"):
            loss.load_state_dict(state["loss"])
        stage.loss_scale = state["loss_scale"]
        worker.memory, messages = stage.moved((state["memory"], state["mailbox"]), copy=copy)
        mailbox |= {(kind, stage.index, batch): each for (kind, batch), each in messages.items()}
    return mailbox

"""Keeps a rank's copy of the other ranks' stages from being read while it is stale."""

import threading
from collections.abc import Sequence
from typing import Any

import torch

from sg.engine.executors.distributed.control_plane import ControlPlane
from sg.engine.executors.distributed.wire import loaded, saved
from sg.engine.job import Messages
from sg.engine.state import load_stages, stage_state
from sg.methods.base import Worker


class RemoteStageCache:
    """Fetches on demand, so one rank may read while the others do anything else.

    Their stages cannot change meanwhile, because no job starts until every rank has come to it.
    """

    def __init__(self, control: ControlPlane, workers: Sequence[Worker], owners: Sequence[int]) -> None:
        """`owners` has each stage's rank, in this rank's pipeline."""
        self._control, self._peers = control, sorted(set(owners) - {control.rank})
        self._workers_of = [
            [worker for worker, owner in zip(workers, owners, strict=True) if owner == rank]
            for rank in range(control.size)
        ]
        self._mailbox: Messages = {}
        self._has_weights = self._has_everything = True
        self.lock = threading.Lock()
        """Held by whoever changes this rank's stages for a moment between jobs."""
        control.handlers["fetch"] = lambda *request: threading.Thread(
            target=self._serve, args=request
        ).start()

    def invalidate(self, mailbox: Messages) -> None:
        """A job begins, and leaves this rank's messages in `mailbox`."""
        self._has_weights = self._has_everything = False
        self._mailbox = mailbox
        own = {worker.stage.index for worker in self._workers_of[self._control.rank]}
        for key in [key for key in mailbox if key[1] not in own]:
            del mailbox[key]

    def refresh(self, everything: bool) -> None:
        if self._has_everything if everything else self._has_weights:
            return
        try:
            for peer in self._peers:
                self._control.post(peer, "fetch", everything)
            for peer in self._peers:
                states = loaded(*self._control.receive("stages", sender=peer).content)
                with self.lock:
                    self._load(self._workers_of[peer], states, everything)
        except BaseException as error:
            # An answer that is left in the inbox would pass for the next one.
            self._control.fail(error)
            raise
        self._has_weights, self._has_everything = True, everything

    def _serve(self, reader: int, everything: bool) -> None:
        try:
            with self.lock:
                states = [self._state(worker, everything) for worker in self._workers_of[self._control.rank]]
                self._control.post(reader, "stages", saved(states))
        except Exception as error:
            self._control.fail(error)

    def _state(self, worker: Worker, everything: bool) -> dict[str, Any]:
        modules = [part.module for part in worker.stage.parts]
        return {
            "modules": [module.state_dict() for module in modules],
            # A state_dict leaves out the buffers that are not persistent.
            "buffers": [dict(module.named_buffers()) for module in modules],
            **(stage_state(worker, self._mailbox) if everything else {"memory": worker.memory}),
        }

    def _load(self, workers: Sequence[Worker], states: list[dict[str, Any]], everything: bool) -> None:
        for worker, state in zip(workers, states, strict=True):
            for part, weights, buffers in zip(
                worker.stage.parts, state["modules"], state["buffers"], strict=True
            ):
                part.module.load_state_dict(weights)
                with torch.no_grad():
                    for name, buffer in buffers.items():
                        part.module.get_buffer(name).resize_(buffer.shape).copy_(buffer)
            worker.memory = worker.stage.moved(state["memory"])
        if everything:
            self._mailbox.update(load_stages(workers, states))

"""Messages, barriers and error propagation between the ranks of a job."""

import atexit
import threading
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from typing import Any, NamedTuple

from sg.engine.executors.distributed.link import Link
from sg.engine.executors.distributed.rendezvous import fresh_store, rank_and_size
from sg.engine.executors.distributed.simulated_link import SimulatedLink
from sg.errors import NonFiniteError, StageError, UsageError

_RELAYED = (NonFiniteError, UsageError, ConnectionError, StageError)
ON_EVERY_RANK = "_sg_on_every_rank"
"""An attribute of an error that all ranks raise at one point. They stay in step, and so stay connected."""


class Message(NamedTuple):
    sender: int
    kind: str
    content: tuple[Any, ...]


class ControlPlane:
    """Messages from one rank to another keep their order. Once any rank fails, every wait raises, on all."""

    def __init__(self, timeout: float, simulated: SimulatedLink | None = None) -> None:
        self.rank, self.size = rank_and_size()
        self.peers = [peer for peer in range(self.size) if peer != self.rank]
        self.store = fresh_store(self.rank, self.size)
        self.error: BaseException | None = None
        self.handlers: dict[str, Callable[..., None]] = {"failed": self._peer_failed}
        """Called as a message of that kind arrives, with its sender and content. They must not block."""
        self._inbox: list[Message] = []
        self._changed = threading.Condition()
        self._links = {
            peer: Link(self.store, self.rank, peer, timeout, self._deliver, self.fail, copy(simulated))
            for peer in self.peers
        }
        for link in self._links.values():
            link.start()
        atexit.register(self.close)

    def post(self, to: int, kind: str, *content: Any) -> None:
        if to == self.rank:
            self._deliver(to, (kind, content))
        else:
            self._links[to].post((kind, content))

    def broadcast(self, kind: str, *content: Any) -> None:
        for peer in self.peers:
            self.post(peer, kind, *content)

    def receive(self, *kinds: str, sender: int | None = None, keep: bool = False) -> Message:
        """Wait for the oldest message of one of these kinds. With `keep` it stays in the inbox."""
        with self._changed:
            while True:
                for index, message in enumerate(self._inbox):
                    if message.kind in kinds and sender in (None, message.sender):
                        return message if keep else self._inbox.pop(index)
                if self.error is not None:
                    raise self.error
                self._changed.wait()

    def raise_error_within(self, seconds: float) -> None:
        with self._changed:
            if self._changed.wait_for(lambda: self.error, seconds) and self.error:
                raise self.error

    def has(self, *kinds: str) -> bool:
        with self._changed:
            return any(message.kind in kinds for message in self._inbox)

    def all_gather(self, purpose: str, value: Any = None) -> list[Any]:
        """A barrier that returns each rank's value. Ranks that give different purposes get an error."""
        if self.error is not None:
            raise self.error
        self.broadcast("all_gather", purpose, value)
        answers = {peer: self.receive("all_gather", sender=peer).content for peer in self.peers}
        for peer, (theirs, _) in answers.items():
            if theirs != purpose:
                error = UsageError(
                    f"The ranks are out of step: rank {self.rank} wants to {purpose}, and rank {peer} to "
                    f"{theirs}. Every rank must make the same calls of run, load_state_dict and close."
                )
                self.fail(error)
                raise error
        return [answers[rank][1] if rank in answers else value for rank in range(self.size)]

    def next_purpose(self) -> str:
        """The purpose of rank 0's next `all_gather`."""
        return self.receive("all_gather", sender=0, keep=True).content[0]

    def fail(self, error: BaseException) -> None:
        kind = next((index for index, each in enumerate(_RELAYED) if isinstance(error, each)), None)
        text = str(error) if kind is not None else f"{type(error).__name__}: {error}"
        self._end(error, -1 if kind is None else kind, f"On rank {self.rank}: {text}")

    def close(self) -> None:
        """Stay for as long as another rank may need this one, and then disconnect."""
        atexit.unregister(self.close)
        with suppress(*_RELAYED):
            if self.error is None:
                self.all_gather("leave")
        self._end(UsageError("The ranks have disconnected."), None, "")
        for link in self._links.values():
            link.join()

    def _peer_failed(self, sender: int, kind: int, text: str) -> None:
        self._end(_RELAYED[kind](text), kind, text)

    def _end(self, error: BaseException, kind: int | None, text: str) -> None:
        with self._changed:
            if self.error is None:
                self.error = error
                if kind is not None:
                    self.broadcast("failed", kind, text)
                for link in self._links.values():
                    link.post(None)
                self._changed.notify_all()

    def _deliver(self, sender: int, message: tuple[str, tuple[Any, ...]]) -> None:
        kind, content = message
        if handler := self.handlers.get(kind):
            handler(sender, *content)
            return
        with self._changed:
            self._inbox.append(Message(sender, kind, content))
            self._changed.notify_all()

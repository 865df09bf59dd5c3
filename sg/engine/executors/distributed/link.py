"""An ordered, two-way connection to one other rank, over gloo."""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from queue import Empty, SimpleQueue
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sg.engine.executors.distributed.simulated_link import SimulatedLink
from sg.engine.executors.distributed.wire import packed, packet_length, unpacked

# Gloo sends nothing until it hears of a matching receive, and takes any message that is not too long for it.
# So many receives of one size are posted ahead, and a message of any size crosses with no round trip.
_FRAME_BYTES = 2**19
_POSTED_FRAMES = 64
_HEARTBEATS_PER_TIMEOUT = 6


class Link:
    """One thread sends and one receives. An idle sender sends empty packets, so silence means trouble."""

    def __init__(
        self,
        store: "dist.Store",
        rank: int,
        peer: int,
        timeout: float,
        deliver: Callable[[int, Any], None],
        fail: Callable[[BaseException], None],
        simulated: SimulatedLink | None = None,
    ) -> None:
        self._simulated = simulated
        self._peer, self._timeout, self._deliver, self._fail = peer, timeout, deliver, fail
        self._far_end = int(peer > rank)
        # A group for each pair, because one timeout closes all the connections of a group.
        pair = dist.PrefixStore(f"{min(rank, peer)}-{max(rank, peer)}", store)
        try:
            self._group: Any = dist.ProcessGroupGloo(pair, 1 - self._far_end, 2, timedelta(seconds=timeout))
        except RuntimeError as error:
            raise ConnectionError(
                f"Rank {rank} could not connect to rank {peer}. Between hosts, set GLOO_SOCKET_IFNAME to the "
                f"network interface that joins them. Gloo said: {error}"
            ) from error
        self._outbox: SimpleQueue[Any] = SimpleQueue()
        self._heard = time.monotonic()
        self._threads = [
            threading.Thread(target=self._guarded, args=[work], name=f"sg-link-{peer}", daemon=True)
            for work in (self._send, self._receive)
        ]

    def start(self) -> None:
        self._heard = time.monotonic()
        for thread in self._threads:
            thread.start()

    def post(self, message: Any) -> None:
        """Never blocks, so a signal handler may call it. None is the last message."""
        self._outbox.put((message, time.monotonic()))

    def join(self) -> None:
        """Wait until both ends have sent their last message, or the connection has broken."""
        for thread in self._threads:
            thread.join()
        self._group = None

    def _send(self) -> None:
        messages: list[Any] = []
        heartbeat = self._timeout / _HEARTBEATS_PER_TIMEOUT
        while None not in messages:
            entries = []
            with suppress(Empty):
                entries.append(self._outbox.get(timeout=heartbeat))
            while not (self._simulated or self._outbox.empty()):
                entries.append(self._outbox.get())
            messages = [message for message, _ in entries]
            try:
                packet = packed(messages)
            except Exception as error:
                self._fail(error)  # the link is sound, and carries the error
                continue
            if self._simulated and entries:
                due = self._simulated.arrival(entries[0][1], len(packet))
                while due - time.monotonic() > heartbeat:
                    time.sleep(heartbeat)
                    self._transmit(packed([]))
                time.sleep(max(0, due - time.monotonic()))
            self._transmit(packet)

    def _transmit(self, packet: Tensor) -> None:
        for frame in packet.split(_FRAME_BYTES):
            self._group.send([frame], self._far_end, 0).wait()

    def _receive(self) -> None:
        posted: deque[tuple[Tensor, Any]] = deque()

        def expect(frame: Tensor) -> None:
            posted.append((frame, self._group.recv([frame], self._far_end, 0)))

        def arrival() -> Tensor:
            frame, request = posted.popleft()
            request.wait()
            self._heard = time.monotonic()
            return frame

        for _ in range(_POSTED_FRAMES):
            expect(torch.empty(_FRAME_BYTES, dtype=torch.uint8))
        while True:
            packet = frame = arrival()
            if (length := packet_length(frame)) > _FRAME_BYTES:
                packet = torch.empty(length, dtype=torch.uint8)
                for index, piece in enumerate(packet.split(_FRAME_BYTES)):
                    if index:
                        expect(frame)
                        frame = arrival()
                    piece.copy_(frame[: len(piece)])
            for message in unpacked(packet):
                if message is None:
                    return
                self._deliver(self._peer, message)
            expect(frame)

    def _guarded(self, work: Callable[[], None]) -> None:
        try:
            work()
        except RuntimeError as error:
            silent = time.monotonic() - self._heard > 0.9 * self._timeout
            lost = ConnectionError(
                f"Rank {self._peer} has been silent for {self._timeout:g} s (executor.timeout): "
                "it is stopped, or its host or the network is down."
                if silent
                else f"The connection to rank {self._peer} broke: it was killed, or has crashed."
            )
            lost.__cause__ = error
            self._fail(lost)
        except Exception as error:
            self._fail(error)

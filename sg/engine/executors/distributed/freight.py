"""Messages between GPUs, over NCCL.

NCCL matches sends and receives by their order alone, and hangs if two ranks disagree on it. So rank 0 fixes
one order for the whole job: a rank offers a message over gloo once it exists, rank 0 calls both ends, and
each rank makes one transfer at a time, as it was called. No receive is posted for a message yet to be made.
"""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor

from sg.engine.executors.distributed.joining import use_device
from sg.engine.executors.distributed.team import Team
from sg.engine.executors.distributed.wire import Layout, put_together, take_apart


class Freight:
    """`group` carries the tensors. What arrives is posted to this rank as if it had come by letter."""

    def __init__(self, team: Team, group: Any, device: torch.device) -> None:
        self._team, self._group, self._device = team, group, device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._offering, self._calling = threading.Lock(), threading.Lock()
        self._offered: deque[list[Tensor]] = deque()
        self._calls: SimpleQueue[tuple[Any, ...] | None] = SimpleQueue()
        team.handlers["offer"] = self._call_both_ends
        team.handlers["transfer"] = lambda _, *call: self._calls.put(call)
        self._thread = threading.Thread(target=self._work, name="sg-freight", daemon=True)
        self._thread.start()

    def post(self, to: int, kind: str, *content: Any) -> None:
        outline, layouts, contents = take_apart(content)
        on_device = [each.to(self._device) for each in contents]
        with self._offering:
            self._offered.append(on_device)
            self._team.post(0, "offer", to, kind, outline, [tuple(layout) for layout in layouts])

    def close(self) -> None:
        self._calls.put(None)
        if self._team.error is not None:
            self._group.abort()
        self._thread.join()
        self._group.shutdown()

    def _call_both_ends(self, source: int, target: int, *description: Any) -> None:
        with self._calling:
            for rank in (source, target):
                self._team.post(rank, "transfer", source, target, *description)

    def _work(self) -> None:
        try:
            use_device(self._device)
            for source, target, kind, outline, described in iter(self._calls.get, None):
                if source == self._team.rank:
                    self._send(target, self._offered.popleft())
                else:
                    tensors = self._receive(source, [Layout(*each) for each in described])
                    self._team.post(target, kind, *put_together(outline, tensors))
        except Exception as error:
            self._team.fail(error)

    def _send(self, target: int, contents: list[Tensor]) -> None:
        with self._beside_the_stages():
            for content in filter(len, contents):
                self._group.send([content], target, 0).wait()

    def _receive(self, source: int, layouts: list[Layout]) -> list[Tensor]:
        contents = [torch.empty(each.nbytes, dtype=torch.uint8, device=self._device) for each in layouts]
        with self._beside_the_stages():
            for content in filter(len, contents):
                self._group.recv([content], source, 0).wait()
        return [each.restored(content, self._device) for each, content in zip(layouts, contents, strict=True)]

    @contextmanager
    def _beside_the_stages(self) -> Iterator[None]:
        """On a stream of its own, after what the stages have launched. Only this thread waits for the end."""
        if self._stream is None:
            yield
            return
        self._stream.wait_stream(torch.cuda.default_stream(self._device))
        with torch.cuda.stream(self._stream):
            yield
        self._stream.synchronize()

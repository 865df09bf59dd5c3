"""Messages between GPUs, over NCCL.

NCCL matches sends and receives by their order alone, and hangs if two ranks disagree on it. So rank 0 fixes
one order for the whole job: a rank offers a message over gloo once it exists, rank 0 tells both ends, and
each rank makes one transfer at a time, in that order. No receive is posted for a message yet to be made.
"""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor

from sg.engine.executors.distributed.control_plane import ControlPlane
from sg.engine.executors.distributed.rendezvous import use_device
from sg.engine.executors.distributed.wire import TensorLayout, flatten, unflatten


class NcclTransport:
    """`group` carries the tensors. What arrives goes into this rank's inbox on the control plane."""

    def __init__(self, control: ControlPlane, group: Any, device: torch.device) -> None:
        self._control, self._group, self._device = control, group, device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._offering, self._scheduling = threading.Lock(), threading.Lock()
        self._offered: deque[list[Tensor]] = deque()
        self._transfers: SimpleQueue[tuple[Any, ...] | None] = SimpleQueue()
        control.handlers["offer"] = self._schedule_transfer
        control.handlers["transfer"] = lambda _, *call: self._transfers.put(call)
        self._thread = threading.Thread(target=self._work, name="sg-nccl", daemon=True)
        self._thread.start()

    def post(self, to: int, kind: str, *content: Any) -> None:
        outline, layouts, contents = flatten(content)
        on_device = [each.to(self._device) for each in contents]
        with self._offering:
            self._offered.append(on_device)
            self._control.post(0, "offer", to, kind, outline, [tuple(layout) for layout in layouts])

    def close(self) -> None:
        self._transfers.put(None)
        if self._control.error is not None:
            self._group.abort()
        self._thread.join()
        self._group.shutdown()

    def _schedule_transfer(self, source: int, target: int, *description: Any) -> None:
        with self._scheduling:
            for rank in (source, target):
                self._control.post(rank, "transfer", source, target, *description)

    def _work(self) -> None:
        try:
            use_device(self._device)
            for source, target, kind, outline, described in iter(self._transfers.get, None):
                if source == self._control.rank:
                    self._send(target, self._offered.popleft())
                else:
                    tensors = self._receive(source, [TensorLayout(*each) for each in described])
                    self._control.post(target, kind, *unflatten(outline, tensors))
        except Exception as error:
            self._control.fail(error)

    def _send(self, target: int, contents: list[Tensor]) -> None:
        with self._on_transfer_stream():
            for content in filter(len, contents):
                self._group.send([content], target, 0).wait()

    def _receive(self, source: int, layouts: list[TensorLayout]) -> list[Tensor]:
        contents = [torch.empty(each.nbytes, dtype=torch.uint8, device=self._device) for each in layouts]
        with self._on_transfer_stream():
            for content in filter(len, contents):
                self._group.recv([content], source, 0).wait()
        return [each.restored(content, self._device) for each, content in zip(layouts, contents, strict=True)]

    @contextmanager
    def _on_transfer_stream(self) -> Iterator[None]:
        """On a stream of its own, after what the stages have launched. Only this thread waits for the end."""
        if self._stream is None:
            yield
            return
        self._stream.wait_stream(torch.cuda.default_stream(self._device))
        with torch.cuda.stream(self._stream):
            yield
        self._stream.synchronize()

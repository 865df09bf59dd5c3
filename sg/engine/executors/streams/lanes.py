"""The stages' streams, and the order between them, the caller's streams and the host."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from sg.engine.executors.streams.cuda import STREAMS_IN_POOL, Cuda, Event, Stream
from sg.trees import map_tensors, tensors_in


class Lanes:
    """A stream for each stage. Neighbours share one if there are too few, or unless `concurrent`."""

    def __init__(self, cuda: Cuda, devices: Sequence[torch.device], concurrent: bool) -> None:
        self.cuda, self.devices = cuda, list(devices)
        self.streams: list[Stream] = []
        self._device_of: list[torch.device] = []
        by_stage: dict[int, Stream] = {}
        for device in dict.fromkeys(devices):
            stages = [stage for stage, each in enumerate(devices) if each == device]
            streams = cuda.streams(device, min(len(stages), STREAMS_IN_POOL) if concurrent else 1, self)
            by_stage |= dict(zip(stages, spread(streams, len(stages)), strict=True))
            self.streams += streams
            self._device_of += [device] * len(streams)
        self.of: list[Stream] = [by_stage[stage] for stage in range(len(devices))]
        self.callers: dict[torch.device, Stream] = {}
        self._carriers: dict[tuple[int, int], Stream] = {}
        self._marks: deque[list[Event]] = deque()
        self._spare_marks: list[list[Event]] = []

    @contextmanager
    def open(self) -> Iterator[None]:
        """The stages follow all that the caller has queued, and have finished when the caller goes on."""
        self.callers = self.cuda.current(self.devices)
        for stream, device in zip(self.streams, self._device_of, strict=True):
            self.event_on(self.callers[device]).wait(stream)
        try:
            yield
        finally:
            self.leave()
            self.finish()

    def leave(self) -> None:
        for stream in self.callers.values():
            self.cuda.use(stream)

    def event_on(self, stream: Stream, timing: bool = False) -> Event:
        event = self.cuda.event(timing)
        event.record(stream)
        return event

    def mark(self) -> None:
        """Note how far every stream has been filled."""
        events = self._spare_marks.pop() if self._spare_marks else [self.cuda.event() for _ in self.streams]
        for event, stream in zip(events, self.streams, strict=True):
            event.record(stream)
        self._marks.append(events)

    def reach_mark(self) -> None:
        """Hold the host until the device has passed the oldest mark."""
        events = self._marks.popleft()
        for event in events:
            event.synchronize()
        self._spare_marks.append(events)

    def finish(self) -> None:
        self._marks.clear()
        self.mark()
        self.reach_mark()

    def carry(self, message: Any, writer: int, reader: int, written: Event) -> Any:
        """Copy a message to the reader's device. The reader's stream must be the current one, and stays so.

        PyTorch copies on the source device's current stream, between barriers with the target's. On the
        writer's own stream, that would tie the two stages together.
        """
        if (writer, reader) not in self._carriers:
            (self._carriers[writer, reader],) = self.cuda.streams(self.devices[writer], 1, self)
        carrier = self._carriers[writer, reader]
        written.wait(carrier)
        for tensor in tensors_in(message):
            self.cuda.lend(tensor, carrier)
        self.cuda.use(carrier)
        self.cuda.use(self.of[reader])
        return map_tensors(
            lambda tensor: tensor.to(self.devices[reader]) if self.cuda.holds(tensor) else tensor, message
        )


def spread(items: Sequence[Any], count: int) -> list[Any]:
    """`count` of the items, in order and in runs of nearly equal length."""
    return [items[index * len(items) // count] for index in range(count)]

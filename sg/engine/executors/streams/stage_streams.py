"""The stages' streams, and the order between them, the caller's streams and the host."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from sg.engine.executors.streams.cuda import STREAMS_IN_POOL, Cuda, Event, Stream
from sg.trees import map_tensors, tensors_in


class StageStreams:
    """A stream for each stage. Neighbours share one if there are too few, or unless `concurrent`."""

    def __init__(self, cuda: Cuda, devices: Sequence[torch.device], concurrent: bool) -> None:
        self.cuda, self.devices = cuda, list(devices)
        self.distinct: list[Stream] = []
        self._device_of: list[torch.device] = []
        by_stage: dict[int, Stream] = {}
        for device in dict.fromkeys(devices):
            stages = [stage for stage, each in enumerate(devices) if each == device]
            streams = cuda.streams(device, min(len(stages), STREAMS_IN_POOL) if concurrent else 1, self)
            by_stage |= dict(zip(stages, spread(streams, len(stages)), strict=True))
            self.distinct += streams
            self._device_of += [device] * len(streams)
        self.of: list[Stream] = [by_stage[stage] for stage in range(len(devices))]
        self.callers: dict[torch.device, Stream] = {}
        self._copy_streams: dict[tuple[int, int], Stream] = {}
        self._progress: deque[list[Event]] = deque()
        self._spare_events: list[list[Event]] = []

    @contextmanager
    def open(self) -> Iterator[None]:
        """The stages follow all that the caller has queued, and have finished when the caller goes on."""
        self.callers = self.cuda.current(self.devices)
        for stream, device in zip(self.distinct, self._device_of, strict=True):
            self.event_on(self.callers[device]).wait(stream)
        try:
            yield
        finally:
            self.use_callers()
            self.synchronize()

    def use_callers(self) -> None:
        for stream in self.callers.values():
            self.cuda.use(stream)

    def event_on(self, stream: Stream, timing: bool = False) -> Event:
        event = self.cuda.event(timing)
        event.record(stream)
        return event

    def record_progress(self) -> None:
        """Record an event at the present end of every stream."""
        events = (
            self._spare_events.pop() if self._spare_events else [self.cuda.event() for _ in self.distinct]
        )
        for event, stream in zip(events, self.distinct, strict=True):
            event.record(stream)
        self._progress.append(events)

    def wait_for_oldest(self) -> None:
        """Block the host until the device has passed the oldest events of `record_progress`."""
        events = self._progress.popleft()
        for event in events:
            event.synchronize()
        self._spare_events.append(events)

    def synchronize(self) -> None:
        self._progress.clear()
        self.record_progress()
        self.wait_for_oldest()

    def copy_to_reader(self, message: Any, writer: int, reader: int, written: Event) -> Any:
        """Copy a message to the reader's device. The reader's stream must be the current one, and stays so.

        PyTorch copies on the source device's current stream, between barriers with the target's. On the
        writer's own stream, that would tie the two stages together.
        """
        if (writer, reader) not in self._copy_streams:
            (self._copy_streams[writer, reader],) = self.cuda.streams(self.devices[writer], 1, self)
        copy_stream = self._copy_streams[writer, reader]
        written.wait(copy_stream)
        for tensor in tensors_in(message):
            self.cuda.record_stream(tensor, copy_stream)
        self.cuda.use(copy_stream)
        self.cuda.use(self.of[reader])
        return map_tensors(
            lambda tensor: tensor.to(self.devices[reader]) if self.cuda.is_on_device(tensor) else tensor,
            message,
        )


def spread(items: Sequence[Any], count: int) -> list[Any]:
    """`count` of the items, in order and in runs of nearly equal length."""
    return [items[index * len(items) // count] for index in range(count)]

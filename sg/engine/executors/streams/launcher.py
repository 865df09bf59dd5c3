"""Queues one job's tasks on the stages' streams."""

import time
from collections import deque
from functools import lru_cache
from typing import Any

from sg.engine.executors.streams.buffers import copied, fill, fits
from sg.engine.executors.streams.capture import CapturedOp, Slot
from sg.engine.executors.streams.cuda import Event
from sg.engine.executors.streams.graphs import Graphs, InFlightBatch
from sg.engine.executors.streams.op_trace import trace_op
from sg.engine.executors.streams.stage_streams import StageStreams
from sg.engine.job import Job, Messages, Metrics, Tick
from sg.engine.timeline import MAX_SPANS
from sg.errors import StageError
from sg.stages.schedule import Key, Task, overlaps
from sg.trees import tensors_in

# How many ticks the host may be ahead, and so how many batches are on the device at once.
_MIN_LEAD, _MAX_LEAD = 2, 8
_STEPS_BETWEEN_REPORTS = 32


class Launcher:
    """The host queues tasks in an order in which they could run, so every wait follows its record."""

    def __init__(self, job: Job, streams: StageStreams, graphs: Graphs | None) -> None:
        self._job, self._streams, self._graphs, self._cuda = job, streams, graphs, streams.cuda
        self._sent: dict[Key, tuple[int, Event]] = {}
        """The writing stage and its event, for each message that comes from another stream."""
        self._deferred: dict[tuple[int, int], list[Task]] = {}
        self._drained_at = job.first_step
        self._finished: list[InFlightBatch] = []
        self._open_ticks: deque[list[InFlightBatch]] = deque()
        self._metrics: list[tuple[Task, Metrics]] = []
        self._spans: deque[tuple[Task, Event, Event]] = deque(maxlen=MAX_SPANS)
        # Each device's clock, set against the host's.
        self._origins = {}
        for device, stream in streams.callers.items() if job.timeline is not None else ():
            event = streams.event_on(stream, timing=True)
            event.synchronize()
            self._origins[device] = event, time.perf_counter()

    def submit(self, tick: Tick, batch: int) -> None:
        plan, graphs = self._job.plan_of(batch), self._graphs
        lead = max(_MIN_LEAD, min(len(self._streams.distinct), _MAX_LEAD)) if _overlaps(plan) else _MIN_LEAD
        while len(self._open_ticks) >= lead:
            self._streams.wait_for_oldest()
            _release(self._open_ticks.popleft())
        slot = None
        if graphs is not None:
            graphs.verify(self._job.guard, batch)
            if graphs.stale:
                self.drain()
                graphs.drop()
            slot = graphs.admit(self._job, batch, plan, tick.messages)
        self._deliver(tick.messages, slot)
        # Shared tensors need the serial order on the device too, starting with the caller's own work.
        is_shared = self._job.overlap.reason is not None
        previous = self._streams.callers[self._streams.devices[0]]
        for task in tick.tasks:
            if is_shared:
                stream = self._streams.of[task.op.stage]
                self._streams.event_on(previous).wait(stream)
                self._launch(task)
                previous = stream
            elif task.op.slack is None:
                self._launch(task)
            else:
                # Its wait would hold up the stage's stream, so it goes in as late as it can.
                self._deferred.setdefault((task.op.stage, task.batch), []).append(task)
        for key, tasks in list(self._deferred.items()):
            if any(task.batch + task.op.lag + (task.op.slack or 0) <= batch for task in tasks):
                self._flush(key)
        self._streams.use_callers()
        self._streams.record_progress()
        self._open_ticks.append(self._finished)
        self._finished = []

    def busy(self) -> bool:
        return bool(self._open_ticks)

    def hold(self, always: bool) -> bool:
        """The stages' Python runs on this thread, so none is running now."""
        # Reading metrics makes the host wait, so `on_step` is called for several steps at a time.
        if self._job.on_step and self._job.feed.schedule.step - self._drained_at >= _STEPS_BETWEEN_REPORTS:
            self.drain()
        return True

    def unreported(self) -> range:
        return range(self._job.reported_step, self._drained_at)

    def report(self, finished: int) -> None:
        self._job.report_steps(finished)

    def drain(self) -> None:
        """Queue what was put off, wait for the device, and hand over the metrics and spans."""
        job, self._drained_at = self._job, self._job.feed.schedule.step
        while self._deferred:
            self._flush(next(iter(self._deferred)))
        for key, (writer, _) in list(self._sent.items()):
            if self._streams.devices[writer] != self._streams.devices[key[1]]:
                self._cuda.use(self._streams.of[key[1]])
                job.mailbox[key] = self._receive(key)
        self._streams.use_callers()
        self._streams.synchronize()
        for retired in (*self._open_ticks, self._finished):
            _release(retired)
        for task, metrics in self._metrics:
            for value in metrics.values():
                self._cuda.record_stream(value, self._streams.callers[self._streams.devices[task.op.stage]])
        job.reports += [(task, name, value) for task, each in self._metrics for name, value in each.items()]
        job.reports += self._graphs.reports() if self._graphs is not None else ()
        for task, *events in self._spans:
            assert job.timeline is not None
            origin, seconds = self._origins[self._streams.devices[task.op.stage]]
            job.timeline.add(task, *(seconds + origin.elapsed_time(event) / 1e3 for event in events))
        for finished in (self._open_ticks, self._finished, self._metrics, self._spans):
            finished.clear()

    def _deliver(self, data: Messages, slot: Slot | None) -> None:
        """Copy the batch on the caller's stream, which may then overwrite or free the original."""
        for key, message in data.items():
            stage = key[1]
            buffers = slot.batches.get(stage) if slot is not None else None
            self._job.mailbox[key] = copied(message) if buffers is None else fill(buffers, message)
            self._sent[key] = (
                stage,
                self._streams.event_on(self._streams.callers[self._streams.devices[stage]]),
            )

    def _flush(self, key: tuple[int, int]) -> None:
        for task in self._deferred.pop(key, ()):
            self._launch(task)

    def _launch(self, task: Task) -> None:
        job, streams, graphs = self._job, self._streams, self._graphs
        op, batch = task
        stage = op.stage
        # A stage's operations on one batch keep their order, which their shared memory pool relies on.
        if (stage, batch) in self._deferred:
            self._flush((stage, batch))
        for kind in op.reads:
            if (kind, stage, batch) not in job.mailbox:
                self._flush_writer((kind, stage, batch))
        self._cuda.use(stream := streams.of[stage])
        inputs = [self._receive((kind, stage, batch)) for kind in op.reads]
        tracked = graphs.in_flight.get(batch) if graphs is not None else None
        captured = self._matching_graph(task, tracked, inputs) if tracked and tracked.slot else None
        start = streams.event_on(stream, timing=True) if job.timeline is not None else None
        job.prepare(task)
        done = self._run(task, tracked, inputs) if captured is None else self._replay(task, captured)
        job.conclude(task)
        if done is not None:
            done.record(stream)
            for kind, reader in op.writes:
                if streams.of[reader] is not stream:
                    self._sent[kind, reader, batch] = stage, done
        if start is not None:
            self._spans.append((task, start, streams.event_on(stream, timing=True)))
        if tracked is not None and graphs is not None:
            tracked.left -= 1
            if not tracked.left:
                self._finished.append(graphs.finish(batch))

    def _flush_writer(self, message: Key) -> None:
        for key, tasks in list(self._deferred.items()):
            for position, task in enumerate(tasks):
                if message in task.outputs:
                    return self._flush_through(key, position)

    def _flush_through(self, key: tuple[int, int], position: int) -> None:
        tasks = self._deferred.pop(key)
        for task in tasks[: position + 1]:
            self._launch(task)
        if rest := tasks[position + 1 :]:
            self._deferred[key] = rest

    def _receive(self, key: Key) -> Any:
        streams, reader, message = self._streams, key[1], self._job.mailbox.pop(key)
        if key in self._sent:
            writer, written = self._sent.pop(key)
            if streams.devices[writer] != streams.devices[reader]:
                return streams.copy_to_reader(message, writer, reader, written)
            written.wait(streams.of[reader])
        return message

    def _matching_graph(self, task: Task, tracked: InFlightBatch, inputs: list[Any]) -> CapturedOp | None:
        """The task's graph with its inputs in place, or None if it has to run eagerly."""
        assert tracked.slot is not None and self._graphs is not None
        stage = task.op.stage
        captured = tracked.slot.ops.get(task.op)
        if captured is None or stage in tracked.fell_back:
            return None
        # An eager stage may have just changed what this one reads.
        if self._graphs.is_outdated(self._job.guard, stage) and not _needs_autograd(inputs):
            tracked.fell_back.add(stage)
            return None
        for message, buffers in zip(inputs, captured.inputs, strict=True):
            if message is not buffers:
                # The writer fell back. Its graph's outputs may alias other buffers, so do so too if possible.
                if tracked.fell_back and tracked.slot.owns(buffers) and not _needs_autograd(inputs):
                    tracked.fell_back.add(stage)
                    return None
                if not fits(message, buffers):
                    tracked.fell_back.add(stage)
                    self._graphs.fall_back(
                        stage, "the messages that it reads change form from batch to batch"
                    )
                    return None
                self._record_stream(message, stage)
                fill(buffers, message)
        return captured

    def _replay(self, task: Task, captured: CapturedOp) -> Event | None:
        if captured.seeds:
            captured.seed(task.batch)
        captured.replay()
        for accumulator, arrivals in captured.arrivals:
            accumulator.arrivals = arrivals
        if captured.log is not None:
            captured.log.note(task)
        for kind, reader, message in captured.outputs:
            self._job.mailbox[kind, reader, task.batch] = message
        return captured.done

    def _run(self, task: Task, tracked: InFlightBatch | None, inputs: list[Any]) -> Event | None:
        job, op = self._job, task.op
        self._record_stream(inputs, op.stage)
        if tracked is not None and tracked.slot is not None:
            inputs = [self._private_copy(task, tracked.slot, message) for message in inputs]
        if tracked is not None and tracked.traces is not None:
            messages, metrics, tracked.traces[op] = trace_op(self._cuda, job, task, inputs)
            if self._graphs is not None and (reason := tracked.traces[op].eager_reason):
                self._graphs.fall_back(op.stage, reason)
        else:
            messages, metrics = job.compute(task, inputs)
        job.mailbox.update(messages)
        self._metrics.append((task, metrics))
        if tracked is not None and tracked.slot is not None and job.overlap.reason is not None:
            job.guard.poll()
        return self._cuda.event() if messages else None

    def _private_copy(self, task: Task, slot: Slot, message: Any) -> Any:
        """A message that an eager operation may keep: a graph's output would be overwritten."""
        if not slot.owns(message):
            return message
        if _needs_autograd(message):
            raise StageError(
                f"{self._job.workers[task.op.stage].stage.name} got a message of a new form at step "
                f"{task.batch + 1}, after its forward pass had run as a graph. Set executor.graphs=false."
            )
        return copied(message)

    def _record_stream(self, message: Any, stage: int) -> None:
        for tensor in tensors_in(message):
            self._cuda.record_stream(tensor, self._streams.of[stage])


_overlaps = lru_cache(maxsize=64)(overlaps)


def _needs_autograd(message: Any) -> bool:
    """A replay does not renew the autograd graph of such a message, so only another replay can read it."""
    return any(tensor.requires_grad for tensor in tensors_in(message))


def _release(retired: list[InFlightBatch]) -> None:
    for tracked in retired:
        if tracked.slot is not None:
            tracked.group.free.append(tracked.slot)

"""One batch's operations as graphs, wired to each other through fixed buffers."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from sg.engine.executors.streams.buffers import empty_buffers
from sg.engine.executors.streams.cuda import Event, Graph
from sg.engine.executors.streams.op_trace import OpTrace
from sg.engine.executors.streams.stage_streams import StageStreams
from sg.engine.job import Job, Metrics
from sg.randomness import derive_seed
from sg.stages.accumulation import Accumulator, Arrivals
from sg.stages.part import Part
from sg.stages.schedule import BATCH, Op, Task

Channel = tuple[str, int]
Report = tuple[Task, str, float]

_LOG_ROWS = 128


class MetricLog:
    """The last values of an operation's metrics. Its graphs shift new ones in, at no cost to the host."""

    def __init__(self, metrics: Mapping[str, torch.dtype], device: torch.device) -> None:
        self._names = list(metrics)
        dtype = reduce(torch.promote_types, metrics.values(), torch.float32)
        self._values = torch.zeros(_LOG_ROWS * len(metrics), dtype=dtype, device=device)
        self._tasks: list[Task] = []
        self._pages: list[tuple[list[Task], Tensor]] = []

    def capture(self, metrics: Metrics) -> None:
        row = [metrics[name].detach().reshape(1) for name in self._names]
        self._values.copy_(torch.cat([self._values[len(row) :], *row]))

    def note(self, task: Task) -> None:
        """Call this after each replay, on its stream."""
        self._tasks.append(task)
        if len(self._tasks) == _LOG_ROWS:
            self._pages.append((self._tasks, self._values.clone()))
            self._tasks = []

    def read(self) -> Iterator[Report]:
        """All that is new. The stream must have finished."""
        pages, self._pages, self._tasks = [*self._pages, (self._tasks, self._values)], [], []
        for tasks, values in pages:
            if tasks:
                rows = values.view(_LOG_ROWS, -1)[-len(tasks) :].tolist()
                for task, row in zip(tasks, rows, strict=True):
                    yield from ((task, name, value) for name, value in zip(self._names, row, strict=True))


@dataclass(slots=True)
class CapturedOp:
    """A captured operation. Each replay reads `inputs` and overwrites `outputs`."""

    replay: Callable[[], None]
    inputs: list[Any]
    outputs: list[tuple[str, int, Any]]
    seeds: list[tuple[torch.Generator, Part, str]]
    log: MetricLog | None
    done: Event | None
    """Recorded after each replay, if another stream reads an output."""
    arrivals: list[tuple[Accumulator, Arrivals]]

    def seed(self, batch: int) -> None:
        for generator, part, phase in self.seeds:
            generator.manual_seed(derive_seed(*part.seed_key(phase, batch)))


@dataclass
class Slot:
    """The graphs and buffers that one batch has to itself until its last operation has finished.

    A stage's graphs in a slot share a memory pool, so they must replay in the order of their capture.
    """

    ops: dict[Op, CapturedOp] = field(default_factory=dict)
    batches: dict[int, Any] = field(default_factory=dict)
    """For each stage that reads the data, where it expects it."""
    graphs: list[Graph] = field(default_factory=list)
    _pools: dict[int, Any] = field(default_factory=dict)
    _written: dict[Channel, Any] = field(default_factory=dict)

    def capture(
        self, streams: StageStreams, job: Job, task: Task, trace: OpTrace, log: MetricLog | None
    ) -> None:
        """Add an operation, after all whose messages it reads. Nothing runs on the device."""
        op, cuda = task.op, streams.cuda
        device, stream = streams.devices[op.stage], streams.of[op.stage]
        cuda.use(stream)
        inputs = [
            self._written.pop((kind, op.stage))
            if (kind, op.stage) in self._written
            else empty_buffers(template, device)
            for kind, template in zip(op.reads, trace.input_templates, strict=True)
        ]
        if op.stage not in self._pools:
            self._pools[op.stage] = cuda.pool()
        graph = cuda.graph(device, len(trace.rng_calls))
        # Kept even if the capture fails: destroying one graph may free scratch memory that others use.
        self.graphs.append(graph)
        seeds: list[tuple[torch.Generator, Part, str]] = []

        def using_generator(part: Part, phase: str, batch: object) -> AbstractContextManager[None]:
            if not part.uses_rng[phase]:
                return nullcontext()
            seeds.append((graph.generators[len(seeds)], part, phase))
            return graph.using_generator(seeds[-1][0])

        settings = job.workers[op.stage].stage.part.settings
        accumulators = [part.learner.accumulator for part in job.workers[op.stage].stage.parts]
        try:
            with settings.seeded_by(using_generator), graph.capturing(self._pools[op.stage]):
                messages, metrics = job.compute(task, inputs)
                if log is not None:
                    log.capture(metrics)
        finally:  # nothing has run, so nothing has arrived
            arrivals = [(each, each.take_arrivals()) for each in accumulators if each is not None]
        outputs = [(kind, reader, message) for (kind, reader, _), message in messages.items()]
        for kind, reader, message in outputs:
            if streams.devices[reader] == device:
                self._written[kind, reader] = message
        crosses = any(streams.of[reader] is not stream for _, reader in op.writes)
        self.ops[op] = CapturedOp(
            graph.replay, inputs, outputs, seeds, log, cuda.event() if crosses else None, arrivals
        )

    def owns(self, message: Any) -> bool:
        outputs = (each for captured in self.ops.values() for _, _, each in captured.outputs)
        return any(message is each for each in (*outputs, *self.batches.values()))

    def expect_batch(self, stage: int, buffers: Any) -> None:
        self.batches[stage] = self._written[BATCH, stage] = buffers

"""Stages side by side on one or more GPUs."""

from collections.abc import Sequence
from typing import Any

import torch

from sg.engine.executors.base import Executor
from sg.engine.executors.streams.accumulators import claim_accumulators, renew_foreign_accumulators
from sg.engine.executors.streams.cuda import Cuda
from sg.engine.executors.streams.graphs import Graphs
from sg.engine.executors.streams.launcher import Launcher
from sg.engine.executors.streams.stage_streams import StageStreams, spread
from sg.engine.job import Job
from sg.errors import UsageError
from sg.methods.base import Worker


class Streams(Executor):
    """One CUDA stream for each stage. With `graphs`, each stage that allows it is captured and replayed.

    `devices` spreads the stages over GPUs, in order and evenly. `concurrent=False` puts all the stages of a
    GPU on one stream, as a baseline.
    """

    name = "streams"
    cuda = Cuda()

    def __init__(
        self,
        graphs: bool = True,
        devices: Sequence[int | str | torch.device] | None = None,
        concurrent: bool = True,
    ) -> None:
        if devices is not None and (
            isinstance(devices, str) or not isinstance(devices, Sequence) or not devices
        ):
            raise UsageError(f"executor.devices must be a list of GPUs, such as [0,1], not {devices!r}.")
        self.graphs, self.devices, self.concurrent = graphs, devices, concurrent
        self._workers: Sequence[Worker] = ()
        self._streams: StageStreams | None = None
        self._graphs: Graphs | None = None

    def prepare(self, costs: Sequence[float], settings: dict[str, Any]) -> None:
        if settings["timing_decides"]:
            raise UsageError(
                "Free running needs device=cpu and executor=threads. A recorded order replays on a GPU."
            )

    def attach(self, workers: Sequence[Worker]) -> None:
        self.close()
        names = self.devices or [worker.stage.part.device for worker in workers]
        if len(names) > len(workers):
            raise UsageError(f"executor.devices names {len(names)} GPUs for {len(workers)} stages.")
        devices = spread([self.cuda.device(name) for name in names], len(workers))
        if devices[0] != (home := self.cuda.device(workers[0].stage.part.device)):
            raise UsageError(f"executor.devices must start with the run's device, {home}, not {devices[0]}.")
        for worker, device in zip(workers, devices, strict=True):
            if self.cuda.device(worker.stage.part.device) != device:
                for part in worker.stage.parts:
                    part.move(device)
                worker.memory = worker.stage.moved(worker.memory)
        if self._streams is None or self._streams.devices != devices:
            self._streams = StageStreams(self.cuda, devices, self.concurrent)
        self._workers = workers
        self._graphs = Graphs(self._streams, workers) if self.graphs else None

    def run(self, job: Job) -> None:
        assert self._streams is not None
        # A stage may let go of a tensor from the caller's stream, such as a buffer, while it still reads it.
        held = job.guard.complete().tensors
        job.overlap.begin(job.feed, job.on_step)
        renew_foreign_accumulators(job.workers)
        with self._streams.open():
            launcher = Launcher(job, self._streams, self._graphs)
            while tick := job.overlap.next_tick(job.feed, launcher):
                launcher.submit(tick, job.feed.schedule.step - 1)
            job.overlap.end(job.feed, launcher)
        claim_accumulators(job.workers)
        del held

    def describe(self) -> dict[str, Any]:
        """`graphs` lists the captured stages, and `eager` gives the reason for each of the others."""
        assert self._streams is not None
        graphs, names = self._graphs, [worker.stage.name for worker in self._workers]
        captured = sorted(graphs.captured) if graphs else []
        return {
            "name": self.name,
            "streams": len(self._streams.distinct),
            "devices": [str(device) for device in self._streams.devices],
            "graphs": [names[stage] for stage in captured],
            "eager": {
                name: graphs.eager_reasons.get(stage, graphs.idle_reason) if graphs else "graphs are off"
                for stage, name in enumerate(names)
                if stage not in captured
            },
        }

    def close(self) -> None:
        if self._graphs is not None:
            self._graphs.drop()

"""The reference executor."""

from collections.abc import Sequence
from typing import Any

from sg.engine.executors.base import Executor
from sg.engine.executors.cpu_graphs import CpuGraphs
from sg.engine.job import Job
from sg.methods.base import Worker


class Serial(Executor):
    """One task after another, each on all of PyTorch's threads. It holds the fewest activations.

    With `graphs`, steady steps on the CPU run from a recording.
    """

    name, overlaps = "serial", False

    def __init__(self, graphs: bool = True) -> None:
        self.graphs = graphs
        self._graphs = CpuGraphs(enabled=False)

    def attach(self, workers: Sequence[Worker]) -> None:
        self._graphs = CpuGraphs(self.graphs and workers[0].stage.part.device.type == "cpu")

    def describe(self) -> dict[str, Any]:
        return {"name": self.name, **self._graphs.describe()}

    def run(self, job: Job) -> None:
        for tick in iter(job.next_tick, None):
            self._graphs.admit(job, tick)
            job.mailbox.update(tick.messages)
            tick.messages.clear()
            for task in tick.tasks:
                job.mailbox.update(self._graphs.perform(job, task, job.take(task)))
            job.report_steps(job.feed.schedule.step)

"""The reference executor."""

from sg.engine.executors.base import Executor
from sg.engine.job import Job


class Serial(Executor):
    """One task after another, each on all of PyTorch's threads. It holds the fewest activations."""

    name = "serial"

    def run(self, job: Job) -> None:
        for tick in job.ticks():
            job.mailbox.update(tick.messages)
            tick.messages.clear()
            for task in tick.tasks:
                job.mailbox.update(job.perform(task, job.take(task)))

"""Hands trials to workers as they become free, until all are done or a signal comes."""

import logging
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Protocol

from tqdm import tqdm

from sg.runs import Interrupted
from sg.runs.signals import StopRequest
from sg.sweeps.task import Failure, Task

log = logging.getLogger(__name__)


class Worker(Protocol):
    def submit(self, task: Task) -> None: ...

    def result(self) -> Failure | None:
        """Wait for the trial."""

    def stop(self) -> None:
        """Ask the trial to save and end."""

    def close(self) -> None:
        """Leave no process behind."""


def run_tasks(tasks: list[Task], workers: Sequence[Worker]) -> list[tuple[Task, str]]:
    """Returns the failed trials with their causes."""
    waiting, idle, failures, done = tasks[::-1], list(workers), [], 0
    running: dict[Future[Failure | None], tuple[Worker, Task]] = {}
    bar = tqdm(total=len(tasks), unit="trial", disable=None, leave=False)
    with StopRequest() as stop, ThreadPoolExecutor(len(workers)) as waiters, bar:
        try:
            while (waiting or running) and not stop():
                while waiting and idle and not stop():
                    worker, task = idle.pop(), waiting.pop()
                    worker.submit(task)
                    running[waiters.submit(worker.result)] = worker, task
                for future in wait(running, timeout=0.2, return_when=FIRST_COMPLETED).done:
                    worker, task = running.pop(future)
                    idle.append(worker)
                    if failure := future.result():
                        failures.append((task, failure.cause))
                    done += 1
                    bar.clear()
                    outcome = "failed" if failure else "finished"
                    log.info("[%d/%d] %s %s", done, len(tasks), outcome, task.folder.path.name)
                    bar.update()
            for worker, _ in running.values():
                worker.stop()
            wait(running)
        finally:
            for worker in workers:
                worker.close()
    if stop():
        raise Interrupted(stop.signal_number, "Stopped and saved. The same command continues the sweep.")
    return failures

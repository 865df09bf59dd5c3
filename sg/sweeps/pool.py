"""Hands trials to workers as they become free, until all are done or a signal comes."""

import logging
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Protocol

from tqdm import tqdm

from sg.errors import UsageError
from sg.runs import Interrupted
from sg.runs.signals import StopRequest
from sg.sweeps.task import Failure, TrialTask

log = logging.getLogger(__name__)
RETRY_SECONDS = (5, 15, 30, 60, 120, 120)  # after each refusal in a row
MAX_STALLS = 5
_SECONDS_BETWEEN_LOOKS = 0.2


class SubmissionRefusedError(Exception):
    """The scheduler did not take a job, and may take it later."""


class TrialWorker(Protocol):
    def submit(self, task: TrialTask) -> None: ...

    def result(self) -> Failure | None:
        """Wait for the trial."""

    def stop(self) -> None:
        """Ask the trial to save and end."""

    def close(self) -> None:
        """Leave no process behind."""


def run_tasks(tasks: list[TrialTask], workers: Sequence[TrialWorker]) -> list[tuple[TrialTask, str]]:
    """Returns the failed trials with their causes."""
    bar = tqdm(total=len(tasks), unit="trial", disable=None, leave=False)
    with StopRequest() as stop, ThreadPoolExecutor(len(workers)) as waiters, bar:
        pool = _TrialPool(tasks, workers, waiters, bar)
        try:
            while (pool.waiting or pool.running) and not stop():
                while pool.can_submit() and not stop():
                    pool.submit()
                pool.collect(stop)
            for worker, _ in pool.running.values():
                worker.stop()
            wait(pool.running)
        finally:
            for worker in workers:
                worker.close()
    if stop():
        raise Interrupted(stop.signal_number, "Stopped and saved. The same command continues the sweep.")
    return pool.failures


class _TrialPool:
    def __init__(
        self, tasks: list[TrialTask], workers: Sequence[TrialWorker], waiters: ThreadPoolExecutor, bar: tqdm
    ) -> None:
        self.waiting, self._idle = tasks[::-1], list(workers)
        self.running: dict[Future[Failure | None], tuple[TrialWorker, TrialTask]] = {}
        self.failures: list[tuple[TrialTask, str]] = []
        self._waiters, self._bar, self._total, self._done = waiters, bar, len(tasks), 0
        self._saved_steps: dict[Path, list[int]] = defaultdict(list)  # before each start of a trial
        self._refusals, self._next_submission, self._last_refusal = 0, 0.0, ""

    def can_submit(self) -> bool:
        return bool(self.waiting and self._idle) and time.monotonic() >= self._next_submission

    def submit(self) -> None:
        worker, task = self._idle[-1], self.waiting[-1]
        steps = task.folder.saved_steps()
        try:
            worker.submit(task)
        except SubmissionRefusedError as refusal:
            self._back_off(str(refusal))
            return
        self._refusals = 0
        self._saved_steps[task.folder.path].append(steps)
        self.running[self._waiters.submit(worker.result)] = self._idle.pop(), self.waiting.pop()

    def collect(self, stop: StopRequest) -> None:
        if not self.running:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        for future in wait(self.running, _SECONDS_BETWEEN_LOOKS, FIRST_COMPLETED).done:
            worker, task = self.running.pop(future)
            self._idle.append(worker)
            self._refusals, self._next_submission = 0, 0.0  # the queue has room again
            self._bar.clear()
            failure, name = future.result(), task.folder.path.name
            if failure and failure.resumable and not stop():
                if not self._is_stalled(task):
                    log.info("%s is submitted again: %s.", name, failure.cause)
                    self.waiting.append(task)
                    continue
                failure.cause += f", and {MAX_STALLS} jobs in a row saved no step. Raise timeout_min"
            if failure:
                self.failures.append((task, failure.cause))
            self._done += 1
            log.info("[%d/%d] %s %s", self._done, self._total, "failed" if failure else "finished", name)
            self._bar.update()

    def _is_stalled(self, task: TrialTask) -> bool:
        return self._saved_steps[task.folder.path].count(task.folder.saved_steps()) >= MAX_STALLS

    def _back_off(self, refusal: str) -> None:
        """A queue that is full, or a scheduler that is busy, must not cost the jobs that it has accepted."""
        none_accepted = not self._saved_steps
        if not self.running and (none_accepted or self._refusals >= len(RETRY_SECONDS)):
            raise UsageError(
                f"The job was not accepted: {refusal}\n"
                f"{len(self.waiting)} trials are left, and the same command runs them."
            )
        if refusal != self._last_refusal:
            self._bar.clear()
            log.warning("A job was not accepted, and will be submitted again: %s", refusal)
        pause = RETRY_SECONDS[min(self._refusals, len(RETRY_SECONDS) - 1)]
        self._next_submission, self._last_refusal = time.monotonic() + pause, refusal
        self._refusals += 1

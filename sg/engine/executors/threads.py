"""Stages side by side on the CPU's cores."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import psutil
import torch

from sg.engine.executors.base import Executor
from sg.engine.executors.cpu_graphs import CpuGraphs
from sg.engine.executors.dispatcher import Dispatcher
from sg.engine.job import Job, Tick
from sg.errors import StageError, UsageError
from sg.methods.base import Worker
from sg.python_state.footprint import of_other_threads
from sg.randomness import GENERATOR_LOCK

MAX_WORKERS = 256


class Threads(Executor):
    """`workers` threads, by default one for each core or stage, that share PyTorch's thread count.

    With `graphs`, steady steps run from a recording, which needs no turns at the GIL.
    """

    name = "threads"

    def __init__(self, workers: int | None = None, graphs: bool = True) -> None:
        if workers is not None and workers not in range(1, MAX_WORKERS + 1):
            raise UsageError(
                f"executor.workers must be a whole number from 1 to {MAX_WORKERS}, not {workers}."
            )
        self._chosen = workers
        self.workers, self.graphs = workers or 1, graphs
        self._graphs = CpuGraphs(graphs)

    def attach(self, workers: Sequence[Worker]) -> None:
        if any(worker.stage.part.device.type != "cpu" for worker in workers):
            raise UsageError("executor=threads runs on the CPU. On a GPU use streams or serial.")
        # With one thread for each operation, asking for this executor still means running side by side.
        cores = max(torch.get_num_threads(), min(2, psutil.cpu_count() or 1))
        self.workers = self._chosen or min(cores, len(workers))
        workers[0].stage.part.settings.seed_every_call = False
        self._code_seen: int | None = None
        self._graphs = CpuGraphs(self.graphs)

    def describe(self) -> dict[str, Any]:
        return {"name": self.name, "workers": self.workers, **self._graphs.describe()}

    def run(self, job: Job) -> None:
        job.guard.poll()
        if self._code_seen != job.guard.code_changes:
            self._code_seen = job.guard.code_changes
            _seed_stages_that_may_draw(job)
        pool = _Pool(job, self._graphs, self.workers)
        with running(pool.dispatcher, self.workers):
            if job.free_running:
                pool.feed_freely()
            else:
                pool.feed()
        pool.watch.check()


def _seed_stages_that_may_draw(job: Job) -> None:
    """Their first batch does not show whether a later one will."""
    for worker in job.workers:
        if job.guard.mentions(worker.stage.index).draws_in_torch:
            worker.stage.part.uses_rng["forward"] = True


class _Pool:
    """One job on the threads."""

    def __init__(self, job: Job, graphs: CpuGraphs, workers: int) -> None:
        self._job, self._graphs, self._workers = job, graphs, workers
        self.dispatcher, self.watch = Dispatcher(job, partial(graphs.perform, job)), _GeneratorWatch(job)
        self._last_eager = -1

    def feed(self) -> None:
        job, dispatcher, overlap = self._job, self.dispatcher, self._job.overlap
        overlap.begin(job.feed, job.on_step, self.watch.excusing)
        while tick := overlap.next_tick(job.feed, self):
            step = job.feed.schedule.step - 1
            if not self._graphs.admit(job, tick):
                self._last_eager = step
            if overlap.in_lock_step:
                dispatcher.submit(Tick(tick.messages, []), step)
                for task in tick.tasks:
                    dispatcher.submit(Tick({}, [task]), step)
                    self.drain()
                continue
            dispatcher.submit(tick, step)
            if len(dispatcher.open_ticks) >= 2 * self._workers + 1 or dispatcher.error:
                # The bound on every queue. Waking costs a thread switch, so several batches are read at once.
                dispatcher.wait_until(lambda: len(dispatcher.open_ticks) <= self._workers + 1)
            elif self._last_eager < step:
                dispatcher.release()
        overlap.end(job.feed, self)

    def feed_freely(self) -> None:
        """Timing decides the result anyway, so nothing is held for the caller's code."""
        job, dispatcher, stages = self._job, self.dispatcher, range(len(self._job.workers))
        while True:
            dispatcher.wait_until(
                lambda: (
                    len(dispatcher.open_ticks) < _FREE_TICKS
                    and any(not dispatcher.backlog[stage] for stage in stages)
                )
            )
            able = [stage not in dispatcher.running or dispatcher.backlog[stage] < 2 for stage in stages]
            with self.watch.excusing():
                self.report(self._finished())
                batch = job.feed.read_both()
            if batch is None:
                break
            dispatcher.submit(job.feed.tick(batch, able), job.feed.schedule.step - 1)
        self.drain()
        with self.watch.excusing():
            self.report(self._finished())

    def busy(self) -> bool:
        return bool(self.dispatcher.open_ticks)

    def hold(self, always: bool) -> bool:
        if always or self._last_eager >= self._finished() or self._graphs.reruns_the_model:
            self.dispatcher.hold()
            return True
        return False

    def drain(self) -> None:
        self.dispatcher.wait_until(lambda: not self.dispatcher.open_ticks)

    def _finished(self) -> int:
        return min(list(self.dispatcher.open_ticks), default=self._job.feed.schedule.step)

    def unreported(self) -> range:
        return range(self._job.reported_step, self._finished())

    def report(self, finished: int) -> None:
        self._job.report_steps(finished)


_FREE_TICKS = 16


@contextmanager
def running(dispatcher: Dispatcher, workers: int) -> Iterator[None]:
    """Threads that work for `dispatcher`, with PyTorch's thread count divided among them."""
    total = torch.get_num_threads()

    def work() -> None:
        # Asking first settles this thread's lazy set-up, which would otherwise undo the setting.
        torch.get_num_threads()
        torch.set_num_threads(max(1, total // workers))
        dispatcher.work()

    threads = [
        threading.Thread(target=work, name=f"sg-stage-{index}", daemon=True) for index in range(workers)
    ]
    torch.set_num_threads(1)
    try:
        for thread in threads:
            thread.start()
        yield
    finally:
        dispatcher.close()
        for thread in threads:
            if thread.is_alive():
                thread.join()
        torch.set_num_threads(total)


class _GeneratorWatch:
    """Catches a stage that drew random numbers although it drew none on its first batch."""

    def __init__(self, job: Job) -> None:
        self._job, self._state = job, torch.get_rng_state()

    def check(self) -> None:
        settings = self._job.workers[0].stage.part.settings
        if torch.equal(self._state, torch.get_rng_state()) or settings.seed_every_call:
            return
        settings.seed_every_call = True
        if not of_other_threads().mentions.draws_in_torch:
            self._job.feed.fail(
                StageError(
                    "A stage drew random numbers after batches on which it drew none, so the last steps "
                    "differ from the serial executor's. Make it draw on every batch, or use executor=serial. "
                    "The engine can go on, with the stages taking turns at the generator."
                )
            )

    @contextmanager
    def excusing(self) -> Iterator[None]:
        """The data may use the default generator."""
        with GENERATOR_LOCK:
            self.check()
            yield
            self._state = torch.get_rng_state()

"""One rank's share of a job."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from sg.engine.executors.dispatcher import Dispatcher
from sg.engine.executors.distributed.control_plane import ControlPlane
from sg.engine.executors.distributed.rendezvous import use_device
from sg.engine.executors.threads import running
from sg.engine.job import Job, Messages, Tick
from sg.partition.paused import portable
from sg.stages.schedule import BATCH, Task

Report = tuple[int, int, int, str, float]
"""A metric's tick, batch, stage, name and value."""


class RankRunner:
    """Runs this rank's tasks on one thread, and exchanges their messages through `send`.

    A tick is settled here once its tasks have run and the messages that it writes to this rank have come.
    """

    def __init__(
        self, job: Job, control: ControlPlane, owners: Sequence[int], send: Callable[..., None]
    ) -> None:
        self.job, self.control, self._owners, self._send = job, control, owners, send
        self._dispatcher = Dispatcher(job, self._perform)
        self._pending: Counter[int] = Counter()
        self._lock = threading.Lock()
        self.begun = self._settled = job.first_step

    def working(self) -> AbstractContextManager[None]:
        return running(self._dispatcher, 1)

    def begin(self, tick: Tick) -> None:
        """`tick` has the tasks of all ranks and, on rank 0, the batch."""
        own = [task for task in tick.tasks if self._is_own(task.op.stage)]
        pending = len(own) + sum(
            self._is_own(stage)
            for task in tick.tasks
            if not self._is_own(task.op.stage)
            for _, stage in task.op.writes
        )
        if self.control.rank:
            pending += sum(BATCH in task.op.reads for task in own)
        self._add_pending(self.begun, pending)
        self._dispatcher.submit(Tick(self._route(self.begun, tick.messages), own), self.begun)
        self._dispatcher.release()
        self.begun += 1

    def receive(self, tick: int, messages: Messages) -> None:
        self._dispatcher.submit(Tick(messages, []), tick)
        self._add_pending(tick, -len(messages))

    def hold(self, always: bool) -> bool:
        self._dispatcher.hold()
        return True

    def release(self) -> None:
        self._dispatcher.release()

    def settled(self) -> int:
        """The first tick that is not settled."""
        with self._lock:
            while self._settled < self.begun and not self._pending[self._settled]:
                del self._pending[self._settled]
                self._settled += 1
        return self._settled

    def finish(self) -> None:
        self._dispatcher.wait_until(lambda: not self._dispatcher.open_ticks)
        self.job.require_finite_weights(
            [stage for stage in range(len(self._owners)) if self._is_own(stage)], self.begun
        )

    def new_reports(self) -> list[Report]:
        reports = self.job.reports[:]
        del self.job.reports[: len(reports)]
        return [
            (
                task.batch + task.op.lag,
                task.batch,
                task.op.stage,
                name,
                self.job.finite(task, name, float(value)),
            )
            for task, name, value in reports
        ]

    def _perform(self, task: Task, inputs: Sequence[Any]) -> Messages:
        tick = task.batch + task.op.lag
        try:
            use_device(self.job.workers[task.op.stage].stage.part.device)
            messages = self._route(tick, self.job.perform(task, inputs))
        except BaseException as error:
            self.control.fail(error)
            raise
        self._add_pending(tick, -1)
        return messages

    def _route(self, tick: int, messages: Messages) -> Messages:
        """Send off the messages for other ranks, and return the rest."""
        by_rank: dict[int, Messages] = defaultdict(dict)
        for key, message in messages.items():
            by_rank[self._owners[key[1]]][key] = message
        kept = by_rank.pop(self.control.rank, {})
        for rank, theirs in by_rank.items():
            self._send(rank, "messages", tick, portable(theirs, stored=False))
        return kept

    def _add_pending(self, tick: int, change: int) -> None:
        with self._lock:
            self._pending[tick] += change
            if not self._pending[tick]:
                self.control.post(self.control.rank, "progress")

    def _is_own(self, stage: int) -> bool:
        return self._owners[stage] == self.control.rank

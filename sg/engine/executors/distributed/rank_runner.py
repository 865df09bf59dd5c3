"""One rank's share of a job."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from sg.engine.executors.dispatcher import Dispatcher
from sg.engine.executors.distributed.control_plane import ControlPlane
from sg.engine.executors.distributed.rendezvous import use_device
from sg.engine.executors.distributed.statistics import Meter, Statistics
from sg.engine.executors.threads import running
from sg.engine.feed import shares
from sg.engine.job import Job, Messages, Tick
from sg.partition.paused import portable
from sg.stages.schedule import BATCH, Task
from sg.trees import tensors_in

Report = tuple[int, int, int, str, float]
"""A metric's tick, batch, stage, name and value."""


class RankRunner:
    """Runs this rank's tasks on one thread, and exchanges their messages through `send`.

    A tick is settled here once its tasks have run and the messages that it writes to this rank have come.
    """

    def __init__(
        self,
        job: Job,
        control: ControlPlane,
        pipelines: Sequence[Sequence[int]],
        send: Callable[..., None],
        meter: Meter,
    ) -> None:
        """`pipelines` has each stage's rank in each replica."""
        self.job, self.control, self._pipelines, self._send, self._meter = (
            job,
            control,
            pipelines,
            send,
            meter,
        )
        self._owners = next(owners for owners in pipelines if control.rank in owners)
        job.remote_stages = {stage for stage in range(len(self._owners)) if not self._is_own(stage)}
        # Replicas wait for each other in each update, so they must come to the updates in one order.
        self._dispatcher = Dispatcher(job, self._perform, one_order=len(pipelines) > 1)
        self._started = time.perf_counter()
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
        self._dispatcher.submit(Tick(self._deal(tick.messages), own), self.begun)
        self._dispatcher.release()
        self.begun += 1

    def receive(self, tick: int, messages: Messages) -> None:
        self._dispatcher.submit(Tick(self.job.decoded(messages), []), tick)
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

    def finish(self) -> Statistics:
        self._dispatcher.wait_until(lambda: not self._dispatcher.open_ticks)
        self._meter.steps += self.begun - self.job.first_step
        self._meter.seconds += time.perf_counter() - self._started
        self.job.require_finite_weights(
            [stage for stage in range(len(self._owners)) if self._is_own(stage)], self.begun
        )
        return self._meter.statistics(
            self.job.workers[self._owners.index(self.control.rank)].stage.part.device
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
        tick, started = task.batch + task.op.lag, time.perf_counter()
        try:
            use_device(self.job.workers[task.op.stage].stage.part.device)
            messages = self._route(tick, self.job.perform(task, inputs), self._owners)
        except BaseException as error:
            self.control.fail(error)
            raise
        self._meter.busy_seconds += time.perf_counter() - started
        self._add_pending(tick, -1)
        return messages

    def _deal(self, batches: Messages) -> Messages:
        """Give each replica its share of the batch, and return this rank's."""
        replicas, kept = len(self._pipelines), Messages()
        dealt = {key: shares(batch, replicas) if replicas > 1 else [batch] for key, batch in batches.items()}
        for replica, owners in enumerate(self._pipelines):
            kept |= self._route(self.begun, {key: each[replica] for key, each in dealt.items()}, owners)
        return kept

    def _route(self, tick: int, messages: Messages, owners: Sequence[int]) -> Messages:
        """Send off the messages for other ranks, and return the rest."""
        by_rank: dict[int, Messages] = defaultdict(dict)
        for key, message in messages.items():
            by_rank[owners[key[1]]][key] = message
        kept = by_rank.pop(self.control.rank, {})
        for rank, theirs in by_rank.items():
            content = portable(theirs, stored=False)
            self._send(rank, "messages", tick, content)
            self._meter.sent(sum(each.nbytes for each in tensors_in(content)))
        return kept

    def _add_pending(self, tick: int, change: int) -> None:
        with self._lock:
            self._pending[tick] += change
            if not self._pending[tick]:
                self.control.post(self.control.rank, "progress")

    def _is_own(self, stage: int) -> bool:
        return self._owners[stage] == self.control.rank

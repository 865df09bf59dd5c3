"""Rank 0 reads the data and starts each tick, so it alone decides where a job ends. The others follow.

rank 0    tick, tick, tick, ... last                        end (everyone's metrics)
others          settled, settled, ...  settled  finished
"""

import time
from collections import defaultdict
from statistics import fmean
from typing import Any, NamedTuple

from sg.engine.executors.distributed.rank_runner import RankRunner, Report
from sg.engine.executors.distributed.statistics import Statistics
from sg.engine.job import Job
from sg.errors import StageError
from sg.stages.schedule import Op, Task

_UPDATES = ("messages", "progress", "settled")


class Ending(NamedTuple):
    stopped: bool
    """Whether any rank asked to stop."""
    statistics: list[Statistics]


class Leader:
    def __init__(self, runner: RankRunner, delay: int, stopped: bool) -> None:
        self._runner, self._job, self._control = runner, runner.job, runner.control
        self._longest_wait, self._stopped = delay, stopped
        self._settled_at = [runner.begun] * self._control.size
        self._settled = runner.begun
        self._reports: dict[int, list[Report]] = defaultdict(list)
        self._own_stop, self._job.feed.stop = self._job.feed.stop, self._stops

    def run(self) -> Ending:
        runner, control = self._runner, self._control
        self._job.overlap.begin(self._job.feed, self._job.on_step)
        while self._start_tick():
            # This bounds every queue on every rank: the batches that the delay hides, and two for each rank.
            while runner.begun - self._settled > self._longest_wait + 2 * control.size or control.has(
                *_UPDATES
            ):
                self._handle_update()
        control.broadcast("last")
        self._job.overlap.end(self._job.feed, self)
        statistics = [runner.finish()]
        for peer in control.peers:
            spans, theirs = control.receive("finished", sender=peer).content
            statistics.append(theirs)
            _add_spans(self._job, spans if peer < control.size // self._job.feed.replicas else [])
        reports = [report for tick in sorted(self._reports) for report in self._reports_of(tick)]
        error = self._job.feed.error
        control.broadcast(
            "end", reports, self._stopped, statistics, error and f"{type(error).__name__}: {error}"
        )
        _keep(self._job, reports)
        return Ending(self._stopped, statistics)

    def busy(self) -> bool:
        return self._settled < self._runner.begun

    def hold(self, always: bool) -> bool:
        return self._runner.hold(always)

    def drain(self) -> None:
        self._runner.release()
        while self.busy():
            self._handle_update()

    def _stops(self) -> bool:
        self._stopped = self._stopped or bool(self._own_stop and self._own_stop())
        return self._stopped

    def _start_tick(self) -> bool:
        job = self._job
        tick = job.overlap.next_tick(job.feed, self)
        if tick is None:
            return False
        waits = (max(task.op.lag, task.op.slack or 0) for task in tick.tasks)
        self._longest_wait = max([self._longest_wait, *waits])
        self._control.broadcast("tick")
        self._runner.begin(tick)
        return True

    def _handle_update(self) -> None:
        sender, kind, content = self._control.receive(*_UPDATES)
        if kind == "messages":
            self._runner.receive(*content)
            return
        settled, reports, stop = content or (self._runner.settled(), self._runner.new_reports(), False)
        self._settled_at[sender] = settled
        self._stopped |= stop
        for report in reports:
            self._reports[report[0]].append(report)
        self._settled = min(self._settled_at)

    def unreported(self) -> range:
        return range(self._job.reported_step, self._settled)

    def report(self, finished: int) -> None:
        for step in range(self._job.reported_step, finished):
            metrics = defaultdict(list)
            for *_, name, value in self._reports_of(step):
                metrics[name].append(value)
            self._job.report_step(dict(metrics))

    def _reports_of(self, tick: int) -> list[Report]:
        """In order, and with replicas as their means."""
        reports = sorted(self._reports[tick], key=lambda each: each[:3])
        if self._job.feed.replicas == 1:
            return reports
        values = defaultdict(list)
        for report in reports:
            values[report[:4]].append(report[4])
        return [(*key, fmean(each)) for key, each in values.items()]


class _Follower:
    def __init__(self, runner: RankRunner) -> None:
        self._runner, self._job, self._control = runner, runner.job, runner.control
        self._reported = runner.begun
        self.hold = runner.hold

    def run(self) -> None:
        overlap, feed = self._job.overlap, self._job.feed
        overlap.begin(feed, on_step=None)
        while self._handle("tick", "last") != "last":
            pass
        overlap.end(feed, self)

    def unreported(self) -> range:
        return range(0)

    def report(self, finished: int) -> None:
        """Only rank 0 calls `on_step`."""

    def busy(self) -> bool:
        return self._reported < self._runner.begun

    def drain(self) -> None:
        self._runner.release()
        while self.busy():
            self._handle()

    def _handle(self, *more: str) -> str:
        runner, feed, overlap = self._runner, self._job.feed, self._job.overlap
        _, kind, content = self._control.receive("messages", "progress", *more)
        if kind == "tick":
            overlap.call(feed.read_rate, self, overlap.before_batch(self), "lr_schedule")
            if feed.error is not None:
                raise feed.error
            runner.begin(feed.tick(None))
        elif kind == "messages":
            runner.receive(*content)
        if (settled := runner.settled()) > self._reported:
            self._reported = settled
            self._control.post(0, "settled", settled, runner.new_reports(), bool(feed.stop and feed.stop()))
        return kind


def follow(runner: RankRunner) -> Ending:
    job, control = runner.job, runner.control
    _Follower(runner).run()
    own = runner.finish()
    control.post(0, "finished", _spans(job), own)
    reports, stopped, statistics, data_error = control.receive("end").content
    _keep(job, reports)
    if data_error:
        job.feed.error = StageError(f"The data failed on rank 0. {data_error}")
    return Ending(stopped, statistics)


def _keep(job: Job, reports: list[Report]) -> None:
    job.reports = [(Task(Op(stage, ""), batch), name, value) for _, batch, stage, name, value in reports]


def _spans(job: Job) -> list[Any]:
    offset = _clock_offset()
    return [
        (op.stage, op.name, op.lag, op.slack, batch, start + offset, end + offset)
        for (op, batch), start, end in (job.timeline.spans if job.timeline else ())
        if batch + op.lag >= job.first_step
    ]


def _add_spans(job: Job, spans: list[Any]) -> None:
    if job.timeline is not None:
        offset = _clock_offset()
        for stage, name, lag, slack, batch, start, end in spans:
            job.timeline.add(Task(Op(stage, name, lag=lag, slack=slack), batch), start - offset, end - offset)


def _clock_offset() -> float:
    """From the timeline's clock, which is each host's own, to the time of day."""
    return time.time() - time.perf_counter()

"""Hands out tasks to threads as their inputs arrive."""

import heapq
import itertools
import threading
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sg.engine.job import Job, Messages, Tick
from sg.partition.paused import thread_of
from sg.stages.schedule import Key, Task


@dataclass(eq=False, slots=True)
class _Entry:
    task: Task
    rank: int
    tick: int
    missing: int = 0
    successor: "_Entry | None" = None


class Dispatcher:
    """Any thread takes the oldest task that can run, which balances stages over threads by real cost."""

    def __init__(
        self, job: Job, perform: Callable[[Task, list[Any]], Messages] | None = None, one_order: bool = False
    ) -> None:
        """With `one_order`, the stages' ordered tasks all run in the order in which they are submitted."""
        self._job, self._one_order = job, one_order
        self._perform = perform or job.perform
        self._lock = threading.Lock()
        self._has_work = threading.Condition(self._lock)
        self._progressed = threading.Condition(self._lock)
        self._ready: dict[int | None, list[tuple[int, _Entry]]] = defaultdict(list)
        """By the thread that must run them, since a paused forward pass cannot change threads."""
        self._threads: dict[Key, int] = {}
        self._active, self._held = 0, False
        self._readers: dict[Key, _Entry] = {}
        self._newest: dict[tuple[int, str | None], _Entry] = {}
        self._ranks = itertools.count()
        self._awaited: Callable[[], bool] = bool
        self._closed = False
        self.error: BaseException | None = None
        self.open_ticks: Counter[int] = Counter()
        """How many tasks of each tick are unfinished."""
        self.backlog: Counter[int] = Counter()
        """For each stage, its unfinished tasks that hold a new batch."""
        self.running: set[int] = set()

    def submit(self, tick: Tick, number: int) -> None:
        """Add tasks of the tick `number`, or messages for them."""
        with self._lock:
            self._deliver(tick.messages)
            for task in tick.tasks:
                entry = _Entry(task, next(self._ranks), number, missing=1)
                self.open_ticks[number] += 1
                for key in task.inputs:
                    if key not in self._job.mailbox:
                        self._readers[key] = entry
                        entry.missing += 1
                if task.op.slack is None:
                    self.backlog[task.op.stage] += not task.op.lag
                if (queue := self._queue_of(task)) in self._newest:
                    self._newest[queue].successor = entry
                    entry.missing += 1
                self._newest[queue] = entry
                self._satisfy(entry)
            self._wake()

    def hold(self) -> None:
        """Wait until no task runs. None starts until `release` or `wait_until`."""
        with self._lock:
            self._held = True
            self._wait(lambda: not self._active)

    def release(self) -> None:
        with self._lock:
            self._held = False
            self._wake()

    def wait_until(self, condition: Callable[[], bool]) -> None:
        """Block the feeding thread until `condition` holds. A task's error is raised here."""
        with self._lock:
            if self._held:
                self._held = False
                self._wake()
            self._wait(condition)

    def _wait(self, condition: Callable[[], bool]) -> None:
        self._awaited = condition
        self._progressed.wait_for(lambda: self.error is not None or condition())
        self._awaited = bool
        if self.error is not None:
            raise self.error

    def _wake(self) -> None:
        if self._held:
            return
        if self._threads:
            self._has_work.notify_all()
        else:
            self._has_work.notify(len(self._ready[None]))

    def work(self) -> None:
        """Run tasks until the dispatcher is closed."""
        entry: _Entry | None = None
        messages: Messages = {}
        try:
            while taken := self._exchange(entry, messages):
                entry = taken[0]
                messages = self._perform(entry.task, taken[1])
                del taken
        except BaseException as error:
            self.close(error)

    def close(self, error: BaseException | None = None) -> None:
        with self._lock:
            self.error = self.error or error
            self._closed = True
            self._has_work.notify_all()
            self._progressed.notify_all()

    def _exchange(self, done: _Entry | None, messages: Messages) -> tuple[_Entry, list[Any]] | None:
        with self._lock:
            if done is not None:
                self._finish(done, messages)
            shared, own = self._ready[None], self._ready[threading.get_ident()]
            while not self._closed and (self._held or not (shared or own)):
                self._has_work.wait()
            if self._closed:
                return None
            _, entry = heapq.heappop(own if own and (not shared or own[0] < shared[0]) else shared)
            self._active += 1
            for key in entry.task.inputs if self._threads else ():
                self._threads.pop(key, None)
            if shared:
                self._wake()
            if entry.task.op.slack is None:
                self.running.add(entry.task.op.stage)
            return entry, self._job.take(entry.task)

    def _finish(self, entry: _Entry, messages: Messages) -> None:
        op = entry.task.op
        self._active -= 1
        for key, message in messages.items():
            if (thread := thread_of(message)) is not None:
                self._threads[key] = thread
        self._deliver(messages)
        messages.clear()
        if op.slack is None:
            self.running.discard(op.stage)
            self.backlog[op.stage] -= not op.lag
        if entry.successor is None:
            del self._newest[self._queue_of(entry.task)]
        else:
            self._satisfy(entry.successor)
        self.open_ticks[entry.tick] -= 1
        if not self.open_ticks[entry.tick]:
            del self.open_ticks[entry.tick]
        if self._threads:
            self._wake()
        if self._awaited():
            self._progressed.notify()

    def _queue_of(self, task: Task) -> tuple[int, str | None]:
        """An op with slack leaves its stage's order but keeps batch order: it may call a user's hook."""
        if task.op.slack is None:
            return 0 if self._one_order else task.op.stage, None
        return task.op.stage, task.op.name

    def _deliver(self, messages: Messages) -> None:
        self._job.mailbox.update(messages)
        for key in messages:
            if key in self._readers:
                self._satisfy(self._readers.pop(key))

    def _satisfy(self, entry: _Entry) -> None:
        entry.missing -= 1
        if not entry.missing:
            pins = filter(None, map(self._threads.get, entry.task.inputs)) if self._threads else iter(())
            heapq.heappush(self._ready[next(pins, None)], (entry.rank, entry))

"""The schedule as plain data: which operation needs which, and how late it runs.

A method's plan lists the operations for one batch. An operation for batch b runs at tick b + lag, and each
stage takes its operations in tick order. That order fixes the result, wherever and whenever they run:

    tick t      stage 0: train(t) ─────────────► predictor_backward(t) ┄┄┄► predictor_step(t - delay)
                            └─activation─┐     ┌─gradient─┘
                stage 1:                 train(t)
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

from sg.errors import UsageError

Key = tuple[str, int, int]
"""A message's kind, the stage that reads it, and its batch. Each message has one reader."""

BATCH = "batch"
"""The kind of message that the data writes, for any stage that reads it: (inputs, labels)."""


class Op(NamedTuple):
    """A call of the method `name` on the stage's worker, with one keyword argument for each kind it reads."""

    stage: int
    name: str
    reads: tuple[str, ...] = ()
    writes: tuple[tuple[str, int], ...] = ()
    lag: int = 0
    slack: int | None = None
    """Set for an operation that uses none of its stage's changing state, and so is outside its order.
    No reader needs its result until this many ticks later."""
    args: tuple[Any, ...] = ()
    current_rate: bool = False
    """Whether a late update takes the learning rate of the tick in which it runs, and not its batch's."""


Plan = tuple[Op, ...]


class Task(NamedTuple):
    op: Op
    batch: int

    @property
    def inputs(self) -> list[Key]:
        return [(kind, self.op.stage, self.batch) for kind in self.op.reads]

    @property
    def outputs(self) -> list[Key]:
        return [(kind, stage, self.batch) for kind, stage in self.op.writes]


class PlanContext(NamedTuple):
    """All that a plan may depend on. `active` says which stages take this batch when they run freely."""

    stages: int
    delay: int
    batch: int
    seed: int = 0
    active: tuple[bool, ...] | None = None
    clips: bool = False


_lag = attrgetter("op.lag")


class Schedule:
    """Deals plans out into ticks, from `start` on. `unfinished` are the batches with messages in flight."""

    def __init__(
        self, plan_of: Callable[[int], Plan], start: int = 0, unfinished: Iterable[int] = ()
    ) -> None:
        self._plan_of = plan_of
        self._due: dict[int, list[Task]] = defaultdict(list)
        self.step = start
        for batch in sorted(set(unfinished)):
            self._add(batch)

    def next_tick(self) -> list[Task]:
        """The next tick's tasks, in an order in which they can run one by one."""
        self._add(self.step)
        tasks = self._due.pop(self.step, [])
        self.step += 1
        return sorted(tasks, key=_lag)

    def _add(self, batch: int) -> None:
        for op in checked(self._plan_of(batch)):
            if batch + op.lag >= self.step:
                self._due[batch + op.lag].append(Task(op, batch))


@lru_cache(maxsize=1024)
def checked(plan: Plan) -> Plan:
    """Refuse a plan that could deadlock, pile up messages, or lose work at a checkpoint."""
    written: dict[tuple[str, int], Op] = {}
    for op in sorted(plan, key=lambda op: op.lag):
        writers = []
        for kind in op.reads:
            if kind != BATCH and (kind, op.stage) not in written:
                raise UsageError(f"Stage {op.stage}'s '{op.name}' reads '{kind}' before anything writes it.")
            writers.append(0 if kind == BATCH else written.pop((kind, op.stage)).lag)
        if op.lag and 0 not in writers:
            raise UsageError(f"Stage {op.stage}'s '{op.name}' runs late, so it must read a message of lag 0.")
        for channel in op.writes:
            if channel in written:
                raise UsageError(f"Two operations write '{channel[0]}' to stage {channel[1]}.")
            written[channel] = op
    for kind, stage in written:
        raise UsageError(f"Nothing reads the '{kind}' that is written to stage {stage}.")
    return plan


def overlaps(plan: Plan) -> bool:
    """Whether stages can work at once: false if an ordered operation waits, at lag 0, on the whole chain."""
    ordered = [op.stage for op in plan if op.slack is None and op.lag == 0]
    last = max(ordered, default=0)
    return last > 0 and 0 not in ordered[ordered.index(last) :]

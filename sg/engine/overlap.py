"""Lets batches overlap only where the stages then read what they would read on the serial executor.

Two things can break that. The caller's code (the loader, `lr_schedule`, `on_step`) may change state while
earlier batches are in flight: the change is taken back until they have finished. And a stage may leave state
for another: batches then run in lock step, one task at a time.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NoReturn, Protocol, TypeVar

from torch import nn

from sg.engine.feed import Feed, Tick
from sg.engine.guard import Guard
from sg.errors import StageError, UsageError
from sg.python_state import Change
from sg.python_state.generators import generator_state
from sg.randomness import GENERATOR_LOCK

T = TypeVar("T")
Calling = Callable[[], AbstractContextManager[Any]]
# After the caller has changed something, so many batches run in lock step, which spares undoing each change.
_QUIET_BATCHES = 8
_INERT: tuple[type, ...] = (type(iter([])), type(iter(())))


class Pipeline(Protocol):
    def busy(self) -> bool:
        """Whether an earlier batch is unfinished."""

    def hold(self, always: bool) -> bool:
        """If the stages may be running the model's Python, stop them between tasks and return True."""

    def drain(self) -> None:
        """Let them go on, and wait until they have finished."""


class Overlap:
    """`owners` has each stage's rank."""

    def __init__(self, guard: Guard, owners: Sequence[int], rank: int) -> None:
        self._guard, self._owners = guard, owners
        self._own, self._first = (
            {stage for stage, owner in enumerate(owners) if owner == each} for each in (rank, 0)
        )
        self.reason: str | None = None
        """Why every batch runs in lock step."""
        self._countdown = 0
        self._overlapped = False
        """Whether batches have overlapped since the stages' changes were last looked at."""
        self._batches: Any = None
        self._generators: Any = None
        self._updates_count = False
        """Whether updates raise the weights' versions, and so could hide a write by the caller."""
        self._written_by_stages: set[Any] = set()
        self._replicated: set[Any] = set()
        self._learn_from_trials()

    @property
    def in_lock_step(self) -> bool:
        return self.reason is not None or self._countdown > 0

    def next_tick(self, feed: Feed, pipeline: Pipeline, report: Callable[[], None] | None) -> Tick | None:
        """Read a batch. `report` calls `on_step` for the steps that have finished."""
        held = self.before_batch(pipeline)
        if report is not None:
            self.call(report, pipeline, held, "on_step")
        if len(set(self._owners)) == 1:
            batch = self.call(feed.read_both, pipeline, held, "loader")
        elif batch := self.call(feed.read_batch, pipeline, held, "loader"):
            self.call(feed.read_rate, pipeline, held, "lr_schedule")
        return feed.checked(self._guard, batch)

    def begin(self, feed: Feed, has_callback: bool, calling: Calling = lambda: GENERATOR_LOCK) -> None:
        """Call this at the start of a job. Its first batch runs alone, unless nothing about it is new.

        `calling` goes around the caller's code, which may use the generator that a stage has just seeded.
        """
        batches, self._calling = feed.batches, calling
        changed = bool(self._guard.changes())
        self._guard.complete()
        self._guard.changes(), self._guard.written_tensors()
        known = self._batches is not None and (batches is self._batches or isinstance(batches, _INERT))
        # The code after a generator's first `yield` runs with the second batch.
        self._countdown = max(self._countdown, 0 if known and not (changed or has_callback) else 2)
        self._batches, self._generators, self._overlapped = batches, generator_state(), False

    def before_batch(self, pipeline: Pipeline) -> bool:
        """Returns whether the stages are held. Their changes are looked at only then."""
        if self.in_lock_step:
            pipeline.drain()
            self._countdown = max(0, self._countdown - 1)
            if not self.in_lock_step:
                self._guard.complete()
        held = pipeline.hold(self._updates_count or not pipeline.busy())
        if held:
            self.after_stages()
        self._overlapped = pipeline.busy()
        return held

    def call(self, function: Callable[[], T], pipeline: Pipeline, held: bool, kind: str) -> T:
        """Run the caller's code. `kind` is "loader", "lr_schedule" or "on_step"."""
        with self._calling():
            result = function()
        changes = [*self._guard.changes(), *self._guard.written_tensors()]
        if held:
            self._generators = generator_state()
        else:
            self._generators = None
            changes = [change for change in changes if not self._may_be_an_update(change)]
        if changes:
            self._follow(changes, pipeline, kind)
        return result

    def after_stages(self) -> None:
        """The stages must be held or finished."""
        guard = self._guard
        changes, written = guard.changes(), guard.written_tensors()
        self._written_by_stages.update(each.identity for each in (*changes, *written) if not each.reversible)
        self._updates_count |= any(map(_is_an_update, written))
        for change in (*changes, *written):
            if not self._own.isdisjoint(guard.stages_reading(change)):
                is_replicated = self._own <= self._first or change.identity in self._replicated
                self._found_change(change, is_replicated, late=self._overlapped)
        if self._generators is not None and generator_state() != self._generators:
            self._found_draws(self._own, late=self._overlapped)
        self._generators = generator_state()

    def _follow(self, changes: Sequence[Change], pipeline: Pipeline, kind: str) -> None:
        guard = self._guard
        for change in changes:
            if kind != "lr_schedule" and set(guard.stages_reading(change)) - self._own:
                raise UsageError(
                    f"The {kind} changed {change.name}, which a stage on another rank reads. "
                    "Pass it with the batch, or set it in lr_schedule, which every rank calls."
                )
        lasting = [change for change in changes if kind == "on_step" or not change.reversible]
        if pipeline.busy():
            if lasting:
                _too_late(f"The {kind} changed {lasting[0].name}")
            for change in reversed(changes):
                change.set(change.before)
            guard.changes()
            pipeline.drain()
            self.after_stages()
            for change in changes:
                if not change.holds(change.before):
                    _too_late(f"Both the {kind} and a stage changed {change.name}")
                change.set(change.after)
            guard.changes()
        if lasting:
            self.reason = self.reason or f"the {kind} changes {lasting[0].name}"
        self._countdown, self._overlapped = _QUIET_BATCHES, False

    def _learn_from_trials(self) -> None:
        guard = self._guard
        for weight, stages in guard.split.ownership.shared_weights().items():
            if not guard.split.boundaries[0].carries_all:
                name = next(name for name, each in guard.split.model.named_parameters() if each is weight)
                self._share(f"several stages read {name}", self._spans_ranks(stages))
        for stage, effects in enumerate(guard.split.effects):
            for change in filter(None, map(guard.as_seen, effects.changes)):
                self._found_change(change, stage in self._first, late=False)
                self._replicated.add(change.identity)
            if effects.draws_in_python:
                self._found_draws({stage}, late=False)
            if effects.leaves_switches_set:
                self._share("the model sets one of PyTorch's switches across a cut", across_ranks=False)

    def _spans_ranks(self, stages: Iterable[int]) -> bool:
        return len({self._owners[stage] for stage in stages}) > 1

    def _found_change(self, change: Change, is_replicated: bool, late: bool) -> None:
        """`is_replicated` says that rank 0 makes it. A paused model's later ranks repeat that."""
        stages = self._guard.stages_reading(change)
        if len(stages) < 2 or _is_an_update(change):
            return
        if late and self.reason is None:
            _too_late(f"A stage changed {change.name}, which another can read,")
        is_replicated &= self._guard.split.paused is not None and change.reversible
        reason = f"a stage changes {change.name}, which another can read"
        self._share(reason, self._spans_ranks(stages) and not is_replicated)

    def _found_draws(self, stages: set[int], late: bool) -> None:
        if late and self.reason is None:
            _too_late("A stage drew from the generator of Python or NumPy")
        self._share("a stage draws from the generator of Python or NumPy", not stages <= self._first)

    def _share(self, reason: str, across_ranks: bool) -> None:
        if across_ranks:
            raise UsageError(
                f"Several ranks would not give the serial result, because {reason}. Pass such state as a "
                "tensor from layer to layer, draw with PyTorch, or train in one process."
            )
        self.reason = self.reason or reason

    def _may_be_an_update(self, change: Change) -> bool:
        """Whether a stage that runs from a graph meanwhile could have made it."""
        return self._guard.is_the_methods(change) or change.identity in self._written_by_stages


def _is_an_update(change: Change) -> bool:
    return isinstance(change.place.holder, nn.Parameter) and change.place.holder.requires_grad


def _too_late(what: str) -> NoReturn:
    raise StageError(
        f"{what} for the first time while other batches were in flight, so the result would differ from the "
        "serial executor's. Do that between calls of run, or use executor=serial."
    )

"""Lets batches overlap only where the stages then read what they would read on the serial executor.

Batches run in lock step, one task at a time, where stages share changing state with each other or with the
caller's code (the loader, `lr_schedule`, `on_step`). The trials and the code show most of that in advance.
Any other change by the caller is taken back until the batches in flight have finished. What cannot be taken
back ends the job with an error, after a whole step.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Protocol

from torch import nn

from sg.engine.feed import Feed, Tick
from sg.engine.guard import Guard
from sg.engine.sharing import RemoteWeights, callers_share, stages_shares
from sg.errors import StageError, UsageError
from sg.python_state import Change
from sg.python_state.footprint import of_other_threads
from sg.python_state.generators import generator_state
from sg.randomness import GENERATOR_LOCK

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

    def unreported(self) -> range:
        """The steps that have finished, and that `on_step` has yet to hear of."""

    def report(self, finished: int) -> None:
        """Call `on_step` for the steps up to `finished`."""


class Overlap:
    """`owners` has each stage's rank, counted within its pipeline as `rank` is."""

    def __init__(self, guard: Guard, owners: Sequence[int], rank: int, replicas: int = 1) -> None:
        self._guard, self._owners, self._rank = guard, owners, rank
        self._own, self._first = (
            {stage for stage, owner in enumerate(owners) if owner == each} for each in (rank, 0)
        )
        self._only_here = self._own if replicas == 1 else set()
        self._reason: str | None = None
        self._callers: dict[str, Any] = {}
        self._callers_reasons: dict[str, str | None] = {}
        """They hold for as long as jobs have these callers."""
        self._remote_weights: dict[str, RemoteWeights] = {}
        self._feed: Feed | None = None
        self._on_step_is_late = False
        self._countdown = 0
        self._overlapped = False
        """Whether batches have overlapped since the stages' changes were last looked at."""
        self._generators: Any = None
        self._updates_count = False
        """Whether updates raise the weights' versions, and so could hide a write by the caller."""
        self._written_by_stages: set[Hashable] = set()
        self._changed_places: set[Hashable] = set()
        self._replicated: set[Hashable] = set()
        self._foresee()

    @property
    def reason(self) -> str | None:
        """Why every batch runs in lock step."""
        return self._reason or next(filter(None, self._callers_reasons.values()), None)

    @property
    def in_lock_step(self) -> bool:
        return self._countdown > 0 or self.reason is not None

    def begin(self, feed: Feed, on_step: Any, calling: Calling = lambda: GENERATOR_LOCK) -> None:
        """Call this at the start of a job. Its first batch runs alone, unless nothing about it is new.

        `calling` goes around the caller's code, which may use the generator that a stage has just seeded.
        """
        guard, self._feed, self._calling, self._on_step = self._guard, feed, calling, on_step
        changes = guard.changes()
        guard.complete()
        guard.changes(), guard.written_tensors()
        if changes:
            self._forget_draws(changes)
            self._foresee_from_code()
        loader = None if isinstance(feed.batches, _INERT) else feed.batches
        for kind, caller in {"loader": loader, "lr_schedule": feed.lr_schedule, "on_step": on_step}.items():
            if changes or kind not in self._callers or caller is not self._callers[kind]:
                self._callers[kind] = caller
                reason = self._callers_reasons[kind] = callers_share(
                    guard, kind, caller, self._changed_places
                )
                self._remote_weights.pop(kind, None)
                if reason and len(self._own) < len(self._owners):
                    self._remote_weights[kind] = RemoteWeights(guard, self._own, kind)
                # The code after a generator's first `yield` runs with the second batch.
                self._countdown = max(self._countdown, 2)
        self._generators, self._overlapped = generator_state(), False

    def next_tick(self, feed: Feed, pipeline: Pipeline) -> Tick | None:
        """Report the steps that have finished, and read a batch."""
        held = self.before_batch(pipeline)
        self._report(feed, pipeline, held)
        if len(self._only_here) == len(self._owners):
            batch = self.call(feed.read_both, pipeline, held, "loader")
        elif batch := self.call(feed.read_batch, pipeline, held, "loader"):
            self.call(feed.read_rate, pipeline, held, "lr_schedule")
        return feed.checked(self._guard, batch)

    def end(self, feed: Feed, pipeline: Pipeline) -> None:
        pipeline.drain()
        self._after_stages()
        self._report(feed, pipeline, held=True)
        self._feed = self._on_step = None
        self._calling = nullcontext

    def before_batch(self, pipeline: Pipeline) -> bool:
        """Returns whether the stages are held. Their changes are looked at only then."""
        if self.in_lock_step:
            pipeline.drain()
            self._countdown = max(0, self._countdown - 1)
            if not self.in_lock_step:
                self._guard.complete()
        held = pipeline.hold(self._updates_count or not pipeline.busy())
        if held:
            self._after_stages()
            if self.in_lock_step and pipeline.busy():
                pipeline.drain()
                self._after_stages()
        self._overlapped = pipeline.busy()
        return held

    def call[T](self, function: Callable[[], T], pipeline: Pipeline, held: bool, kind: str) -> T:
        """Run the caller's code. `kind` is "loader", "lr_schedule" or "on_step"."""
        with self._calling(), self._remote_weights.get(kind) or nullcontext():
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

    def _report(self, feed: Feed, pipeline: Pipeline, held: bool) -> None:
        steps = pipeline.unreported() if self._on_step is not None else range(0)
        # Only the call for the latest step comes when the serial executor would make it.
        for finished in sorted({min(steps.stop, feed.schedule.step - 1), steps.stop}):
            if finished > steps.start:
                self._on_step_is_late = finished < feed.schedule.step
                self.call(partial(pipeline.report, finished), pipeline, held, "on_step")

    def _after_stages(self) -> None:
        """The stages must be held or finished."""
        guard = self._guard
        changes, written = guard.changes(), guard.written_tensors()
        self._written_by_stages.update(each.identity for each in (*changes, *written) if not each.reversible)
        self._updates_count |= any(map(_is_an_update, written))
        for change in (*changes, *written):
            if not self._own.isdisjoint(guard.stages_reading(change)):
                is_replicated = self._own <= self._first or change.identity in self._replicated
                self._found_change(change, is_replicated)
        before, self._generators = self._generators, generator_state()
        if before not in (None, self._generators):
            self._found_draws(self._own)

    def _follow(self, changes: Sequence[Change], pipeline: Pipeline, kind: str) -> None:
        guard = self._guard
        for change in changes:
            if kind != "lr_schedule" and set(guard.stages_reading(change)) - self._only_here:
                self._refuse(
                    UsageError(
                        f"The {kind} changed {change.name}, which a stage on another rank reads. "
                        "Pass it with the batch, or set it in lr_schedule, which every rank calls."
                    )
                )
        lasting = [change for change in changes if kind == "on_step" or not change.reversible]
        if lasting and (pipeline.busy() or (kind == "on_step" and self._on_step_is_late)):
            self._too_late(f"The {kind} changed {lasting[0].name}", lasting)
        if lasting:
            self._reason = self._reason or f"the {kind} changes {lasting[0].name}"
        if pipeline.busy():
            self._finish_without([change for change in changes if change.reversible], pipeline, kind)
        self._forget_draws(changes)
        self._countdown, self._overlapped = _QUIET_BATCHES, False

    def _finish_without(self, changes: Sequence[Change], pipeline: Pipeline, kind: str) -> None:
        """Take the changes back while the batches in flight finish."""
        for change in reversed(changes):
            change.set(change.before)
        self._guard.changes()
        try:
            pipeline.drain()
            self._guard.poll()
            by_stages = {change.identity for change in self._guard.pending}
            self._after_stages()
        finally:
            for change in changes:
                change.set(change.after)
        self._guard.changes()
        if both := [change for change in changes if change.identity in by_stages]:
            self._too_late(f"Both the {kind} and a stage changed {both[0].name}", both)
            self._reason = self.reason or f"both the {kind} and a stage change {both[0].name}"

    def _forget_draws(self, changes: Iterable[Change]) -> None:
        """A stage that drew no random numbers may do so now, as when a dropout rate rises from zero."""
        for stage in {stage for change in changes for stage in self._guard.stages_reading(change)}:
            part = self._guard.workers[stage].stage.part
            part.uses_rng = {phase: draws for phase, draws in part.uses_rng.items() if draws}

    def _foresee(self) -> None:
        guard = self._guard
        for weight, stages in guard.split.ownership.shared_weights().items():
            if not guard.split.boundaries[0].carries_all:
                name = next(name for name, each in guard.split.model.named_parameters() if each is weight)
                self._share(f"several stages read {name}", self._spans_ranks(stages))
        for stage, effects in enumerate(guard.split.effects):
            for change in filter(None, map(guard.as_seen, effects.changes)):
                self._found_change(change, stage in self._first)
                self._replicated.add(change.identity)
            if effects.draws_in_python:
                self._found_draws({stage})
            if effects.leaves_switches_set:
                self._share("the model sets one of PyTorch's switches across a cut", across_ranks=False)
        self._foresee_from_code()

    def _foresee_from_code(self) -> None:
        for stages, reason in stages_shares(self._guard, self._changed_places):
            # Lock step does not help across ranks, and a guess is no ground for a refusal.
            if not self._spans_ranks(stages):
                self._share(reason, across_ranks=False)

    def _spans_ranks(self, stages: Iterable[int]) -> bool:
        return len({self._owners[stage] for stage in stages}) > 1

    def _found_change(self, change: Change, is_replicated: bool) -> None:
        """`is_replicated` says that rank 0 makes it. A paused model's later ranks repeat that."""
        if _is_an_update(change):
            return
        if change.reversible:
            self._changed_places.add(change.place.key)
        if len(stages := self._guard.stages_reading(change)) < 2:
            return
        if self._overlapped and self.reason is None:
            self._too_late(f"A stage changed {change.name}, which another can read,", [change])
        is_replicated &= self._guard.split.paused is not None and change.reversible
        reason = f"a stage changes {change.name}, which another can read"
        self._share(reason, self._spans_ranks(stages) and not is_replicated)

    def _found_draws(self, stages: set[int]) -> None:
        if self._overlapped and self.reason is None and not of_other_threads().mentions.draws_in_python:
            self._too_late("A stage drew from the generator of Python or NumPy")
        self._share("a stage draws from the generator of Python or NumPy", not stages <= self._first)

    def _share(self, reason: str, across_ranks: bool) -> None:
        if across_ranks:
            self._refuse(
                UsageError(
                    f"Several ranks would not give the serial result, because {reason}. Pass such state as "
                    "a tensor from layer to layer, draw with PyTorch, or train in one process."
                )
            )
        self._reason = self._reason or reason

    def _too_late(self, what: str, changes: Sequence[Change] = ()) -> None:
        """Unless another thread of the user's made the changes: then no executor would fix their time."""
        foreign = of_other_threads()
        if not changes or not all(foreign.writes(change.place) for change in changes):
            self._refuse(
                StageError(
                    f"{what} for the first time while other batches were in flight, so the last steps may "
                    "differ from the serial executor's. Do that between calls of run, or use "
                    "executor=serial. The engine can go on, in lock step."
                )
            )

    def _refuse(self, error: Exception) -> None:
        """Only the rank that reads the data can end a job after a whole step."""
        if self._feed is None or self._rank:
            raise error
        self._feed.fail(error)

    def _may_be_an_update(self, change: Change) -> bool:
        """Whether a stage that runs from a graph meanwhile could have made it."""
        return self._guard.is_the_methods(change) or change.identity in self._written_by_stages


def _is_an_update(change: Change) -> bool:
    return isinstance(change.place.holder, nn.Parameter) and change.place.holder.requires_grad

"""The one check, before each batch, of all that the stages can read.

CPU graphs and CUDA graphs are dropped when it finds a change, and executors that overlap batches learn from
it when they must not.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from sg.engine.model_watch import ModelWatch
from sg.errors import UsageError
from sg.methods.base import Worker
from sg.partition.chain import containers
from sg.partition.splitting import Split
from sg.python_state import Change, PythonState
from sg.python_state.footprint import Footprint
from sg.python_state.reach import Place
from sg.python_state.source import Mentions
from sg.python_state.variables import Variable, compared_by_value
from sg.stages.learner import Learner

_RATE, _SETTINGS = "an optimiser's rate", "an optimiser's settings"
_SEQUENTIALS_TABLES = (
    "_modules",
    "_forward_hooks",
    "_forward_pre_hooks",
    "_backward_hooks",
    "_backward_pre_hooks",
)


class Guard:
    """Its groups of roots are each stage's share of the model, the code around those, and each worker."""

    def __init__(
        self, split: Split, workers: Sequence[Worker], watch: ModelWatch, optimizers: bool = True
    ) -> None:
        """Changes to `optimizers` matter only to CUDA graphs, and where batches overlap."""
        self.split, self.workers, self._watch = split, workers, watch
        self.changes_of = [0] * len(workers)
        """For each stage, how often something that it can read has changed."""
        self.last_change = [""] * len(workers)
        self.code_changes, self.latest_change = 0, ""
        """The same for all stages together, but without the optimisers, which CPU graphs leave to Python."""
        self._state: PythonState | None = None
        self._is_complete = self._may_be_untrainable = False
        self._optimizers = [
            _optimizer_variables([part.learner for part in each.stage.parts]) if optimizers else []
            for each in workers
        ]
        self.pending: list[Change] = []
        """What `changes` will return."""
        self._versions: list[int] = []

    def poll(self) -> None:
        """Bring the counts up to date."""
        if self._state is None:
            self.complete()
        elif changes := self._state.update():
            self.pending += changes
            self._is_complete, self._may_be_untrainable = False, True
            for change in changes:
                if change.place.attribute not in (_RATE, _SETTINGS):
                    self.code_changes, self.latest_change = self.code_changes + 1, change.name
                for stage in self.stages_reading(change) if change.place.attribute != _RATE else ():
                    self.changes_of[stage] += 1
                    self.last_change[stage] = change.name

    def changes(self) -> list[Change]:
        """What has changed since the last call, apart from the values in tensors."""
        self.poll()
        found, self.pending = self.pending, []
        return found

    def written_tensors(self) -> list[Change]:
        """The tensors that were changed in place since the last call."""
        state = self._state or self.complete()
        written = state.written_since(self._versions)
        if written:
            self._versions = state.versions()
        return written

    def require_trainable(self) -> None:
        """Refuse a change that the stages cannot follow."""
        if not self._may_be_untrainable:
            return
        self._watch.require_same_layers()
        if self.split.is_outdated():
            raise UsageError(
                "A Sequential with a cut inside got a hook in mid-run. Add it before calling run."
            )
        self._may_be_untrainable = False

    def complete(self) -> PythonState:
        """The snapshot, with the objects that changes have brought in."""
        if self._state is None or not self._is_complete:
            if self._state is not None:
                self.poll()
                self.pending += self.written_tensors()
            self._state, self._is_complete = self._snapshot(), True
            self._versions = self._state.versions()
        return self._state

    def obstacle(self, stage: int) -> str | None:
        """Why no check can show that the stage's step would repeat."""
        obstacles, count = self.complete().obstacles, len(self.workers)
        around = obstacles.get(count) if self.split.paused else None
        return obstacles.get(stage) or obstacles.get(count + 1 + stage) or around

    def as_seen(self, change: Change) -> Change | None:
        """A change that another snapshot found, if the stages can read what changed."""
        place = self.complete().places.get(change.place.key)
        return None if place is None else change._replace(place=place)

    def is_the_methods(self, change: Change) -> bool:
        """Whether only a worker or a helper, such as a predictor, holds what changed."""
        is_optimizers = change.place.attribute in (_RATE, _SETTINGS)
        return min(change.place.readers) > len(self.workers) and not is_optimizers

    def stages_reading(self, change: Change) -> Collection[int]:
        count, readers, holder = len(self.workers), change.place.readers, change.place.holder
        if isinstance(holder, Tensor) and holder in self.split.ownership.readers:
            return self.split.ownership.readers[holder]
        assert self._state is not None
        # The code around the stages may read an attribute of one of them.
        if count in readers or (self.split.paused and change.attribute in self._state.mentions[count].names):
            return range(count)
        return {group % (count + 1) for group in readers}

    def mentions(self, stage: int) -> Mentions:
        """In the code that the stage runs, as far as it is not a library's."""
        found, mentions, count = Mentions(), self.complete().mentions, len(self.workers)
        for group in (stage, count, count + 1 + stage):
            found.add(mentions[group])
        return found

    def written_places(self) -> Iterator[Change]:
        """What the stages' code looks as if it changes, though perhaps only on a rare batch."""
        state = self.complete()
        for place in state.places.values():
            names = (place.written_by(state.mentions[group]) for group in sorted(place.readers))
            # `self.calls += 1` leaves the class's `calls = 0` as it is.
            if not isinstance(place.holder, type) and (name := next(filter(None, names), None)):
                yield Change(place, name, None, None)

    def tensors(self) -> list[Change]:
        """Each as if it had been written."""
        places = self.complete().places.values()
        return [Change(place, None, None, None) for place in places if isinstance(place.holder, Tensor)]

    def places_in(self, footprint: Footprint) -> list[Place]:
        """Those that the stages can read too."""
        places = self.complete().places
        return [places[key] for key in footprint.keys if key in places]

    def holds_any(self, modules: Iterable[nn.Module]) -> bool:
        places = self.complete().places
        return any(id(vars(each)) in places for module in modules for each in module.modules())

    def _snapshot(self) -> PythonState:
        split, stages = self.split, [worker.stage for worker in self.workers]
        groups: list[list[Any]] = [[stage.injector] for stage in stages]
        groups[-1].append(stages[-1].loss)
        if split.paused is None:
            sequentials = containers(split.model, [boundary.cut for boundary in split.boundaries])
            around = [vars(each)[name] for each in sequentials for name in _SEQUENTIALS_TABLES]
            for group, stage in zip(groups, stages, strict=True):
                group.append(stage.module)
            inner = [child for each in sequentials for child in each.children()]
        else:
            inner, around = list(split.paused.blocks), [split.model]
            for module, index in split.paused.blocks.items():
                groups[index].append(module)
        methods = [
            [
                worker,
                *(part.module for part in worker.stage.helpers.values()),
                *self._optimizers[worker.stage.index],
            ]
            for worker in self.workers
        ]
        return PythonState([*groups, around, *methods], stops={len(stages): inner})


def _optimizer_variables(learners: Sequence[Learner]) -> list[Variable]:
    return [
        compared_by_value(lambda: [learner.settings() for learner in learners], None, _SETTINGS),
        compared_by_value(lambda: [learner.rate_edits() for learner in learners], None, _RATE),
    ]

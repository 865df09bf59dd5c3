"""Runs grouped over their seeds, and the choice among tuned values. It never looks at a test score."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean, stdev
from typing import Any, Self

from sg.errors import UsageError, unknown
from sg.reports.sources import Run
from sg.sweeps.criterion import Criterion


@dataclass(frozen=True)
class Score:
    mean: float
    deviation: float | None  # the sample standard deviation, which one seed does not have
    count: int

    @classmethod
    def of(cls, values: list[Any]) -> Self:
        if None in values:  # leaving out a seed that overflowed would flatter the mean
            return cls(math.nan, None, len(values))
        return cls(fmean(values), stdev(values) if len(values) > 1 else None, len(values))


@dataclass
class Group:
    """One setting, with all of its seeds."""

    labels: dict[str, str]
    runs: list[Run]

    @property
    def finished(self) -> list[Run]:
        return [run for run in self.runs if run.finished]

    def score(self, metric: str) -> Score | None:
        values = [run.summary[metric] for run in self.finished if metric in run.summary]
        return Score.of(values) if values else None


def group_runs(runs: list[Run], keys: Sequence[str]) -> list[Group]:
    grouped = defaultdict(list)
    for run in runs:
        grouped[run.at(keys)].append(run)
    return [Group(dict(zip(keys, values, strict=True)), members) for values, members in grouped.items()]


def criterion_for(runs: list[Run], text: str | None) -> Criterion:
    scored = [{name for name in run.summary if name.startswith("val_")} for run in runs if run.finished]
    if not scored:
        return Criterion.parse(text or "val_loss")
    shared = set.intersection(*scored)
    if not shared:
        raise UsageError("Tuned values are selected on validation data, and some of these runs have none.")
    criterion = Criterion.parse(text or ("val_error" if "val_error" in shared else "val_loss"))
    if criterion.metric not in shared:
        raise unknown("validation metric", criterion.metric, sorted(shared))
    return criterion


def select(groups: list[Group], keys: Sequence[str], criterion: Criterion) -> list[Group]:
    """The best of each set of groups that agree in `keys`."""
    rivals = defaultdict(list)
    for group in groups:
        rivals[tuple(group.labels[key] for key in keys)].append(group)
    return [min(candidates, key=partial(_rank, criterion)) for candidates in rivals.values()]


def _rank(criterion: Criterion, group: Group) -> tuple[int, float]:
    """Lower is better. A value that lost a seed cannot win by the luck of the others."""
    score = group.score(criterion.metric)
    if score is None or math.isnan(score.mean):
        return 0, -len(group.finished)
    return -score.count, -score.mean if criterion.maximize else score.mean

"""What a report says, before it is laid out."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from sg.errors import UsageError, unknown
from sg.reports.differences import Comparison, baseline_labels, compare
from sg.reports.facts import Facts, distinct, facts_of
from sg.reports.published import Published
from sg.reports.selection import Group, criterion_for, group_runs, select
from sg.reports.sources import UNSET, Run, read_sources
from sg.sweeps.criterion import Criterion
from sg.sweeps.origin import without_paths

_ALIASES = {"predictor_parameters": "helper_parameters"}


@dataclass
class Report:
    keys: list[str]  # these name a group
    tuned: list[str]  # and these were selected for it
    groups: list[Group]
    metrics: list[str]
    columns: str | None
    published: Published | None
    facts: Facts
    baseline: dict[str, str] = field(default_factory=dict)  # the labels of the groups to compare with

    @cached_property
    def comparisons(self) -> list[Comparison]:
        return compare(self.groups, self.keys, self.baseline) if self.baseline else []

    def shown(self, key: str, value: str) -> str:
        """A path keeps as many of its last parts as it takes to tell it from the key's other values."""
        return self._shown[key][value]

    @cached_property
    def _shown(self) -> dict[str, dict[str, str]]:
        keys = distinct(key for group in self.groups for key in group.labels)
        return {key: _shortened({group.labels[key] for group in self.groups}) for key in keys}


def _shortened(values: set[str]) -> dict[str, str]:
    for parts in range(1, 2 + max(value.count("/") for value in values)):
        short = {value: without_paths(value, parts) for value in values}
        if len(set(short.values())) == len(values):
            return short
    return {value: value for value in values}


def build_report(
    paths: Sequence[Path],
    *,
    columns: str | None = None,
    metrics: Sequence[str] = (),
    published: Published | None = None,
    criterion: str | None = None,
    every_value: bool = False,
    baseline: Sequence[str] = (),
) -> Report:
    sources = read_sources(paths)
    runs, tuned = sources.runs, [] if every_value else sources.tune
    keys = [key for key in sources.keys if key not in tuned]
    known = [key for key in distinct(key for run in runs for key in run.settings) if key != "seed"]
    compared = baseline_labels(baseline, known)
    for key in [*(published.keys if published else []), *([columns] if columns else []), *compared]:
        if key in tuned:
            raise UsageError(f"{key} is tuned, so the table has only its best value. Add --all to see each.")
        if key not in known:
            raise unknown("key", key, known)
        keys += [key] if key not in keys else []

    groups, facts = group_runs(runs, [*keys, *tuned]), []
    if criterion and not tuned:
        raise UsageError("--select chooses among the values of tuning keys, and this table has none.")
    if tuned:
        chosen_by = criterion_for(runs, criterion or sources.select)
        groups = select(groups, keys, chosen_by)
        facts.append(("Selection", _describe(chosen_by, tuned)))
    if published:
        facts.append(("Published", published.source))
        for labels, _ in published.entries:
            if not any(labels.items() <= group.labels.items() for group in groups):
                groups.append(Group(dict.fromkeys([*keys, *tuned], UNSET) | labels, []))
    facts = facts_of(runs, [run for group in groups for run in group.runs]) + facts
    return Report(
        keys, tuned, groups, _metrics(runs, metrics, published), columns, published, facts, compared
    )


def _metrics(runs: list[Run], wanted: Sequence[str], published: Published | None) -> list[str]:
    measured = distinct(
        name
        for run in runs
        if run.finished
        for name, value in run.summary.items()
        if name != "format" and (value is None or type(value) in (int, float))
    )
    scores = [name for name in measured if name.startswith(("val_", "test_"))]
    scores.sort(key=lambda name: (name.endswith("_loss"), name.partition("_")[2], name.startswith("test_")))
    scores += [name for name in ("solved_length", "best_step") if name in measured]
    wanted = [_ALIASES.get(name, name) if name not in measured else name for name in wanted]
    wanted = [
        f"engine.{name}" if name not in measured and f"engine.{name}" in measured else name for name in wanted
    ]
    shown = distinct([*(wanted or [*scores, "train_seconds"]), *([published.metric] if published else [])])
    for name in shown:
        if measured and name not in measured:
            raise unknown("metric", name, measured)
    return shown


def _describe(criterion: Criterion, tuned: list[str]) -> str:
    best = "highest" if criterion.maximize else "lowest"
    return (
        f"{', '.join(tuned)} by the {best} mean {criterion.metric}, among the values with most finished seeds"
    )

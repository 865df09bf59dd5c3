"""What a report says, before it is laid out."""

import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from sg.errors import UsageError, unknown
from sg.reports.published import Published
from sg.reports.selection import Group, criterion_for, group_runs, select
from sg.reports.sources import UNSET, Run, read_sources
from sg.sweeps.criterion import Criterion
from sg.sweeps.origin import without_paths


@dataclass
class Report:
    keys: list[str]  # these name a group
    tuned: list[str]  # and these were selected for it
    groups: list[Group]
    metrics: list[str]
    columns: str | None
    published: Published | None
    facts: list[tuple[str, str]]


def build_report(
    paths: Sequence[Path],
    *,
    columns: str | None = None,
    metrics: Sequence[str] = (),
    published: Published | None = None,
    criterion: str | None = None,
    every_value: bool = False,
) -> Report:
    sources = read_sources(paths)
    runs, tuned = sources.runs, [] if every_value else sources.tune
    keys = [key for key in sources.keys if key not in tuned]
    known = [key for key in _distinct(key for run in runs for key in run.settings) if key != "seed"]
    for key in [*(published.keys if published else []), *([columns] if columns else [])]:
        if key in tuned:
            raise UsageError(f"{key} is tuned, so the table has only its best value. Add --all to see each.")
        if key not in known:
            raise unknown("key", key, known)
        keys += [key] if key not in keys else []

    groups, facts = group_runs(runs, [*keys, *tuned]), _origins(runs)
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
    return Report(keys, tuned, groups, _metrics(runs, metrics, published), columns, published, facts)


def _metrics(runs: list[Run], wanted: Sequence[str], published: Published | None) -> list[str]:
    measured = _distinct(
        name
        for run in runs
        if run.finished
        for name, value in run.summary.items()
        if name != "format" and isinstance(value, int | float | None)
    )
    scores = [name for name in measured if name.startswith(("val_", "test_"))]
    scores.sort(key=lambda name: (name.endswith("_loss"), name.partition("_")[2], name.startswith("test_")))
    scores += ["solved_length"] * ("solved_length" in measured)
    shown = _distinct([*(wanted or [*scores, "train_seconds"]), *([published.metric] if published else [])])
    for name in shown:
        if measured and name not in measured:
            raise unknown("metric", name, measured)
    return shown


def _describe(criterion: Criterion, tuned: list[str]) -> str:
    best = "highest" if criterion.maximize else "lowest"
    return (
        f"{', '.join(tuned)} by the {best} mean {criterion.metric}, among the values with most finished seeds"
    )


def _origins(runs: list[Run]) -> list[tuple[str, str]]:
    finished = [run for run in runs if run.finished]
    origins = [origin for run in finished for origin in run.folder.origins()]
    commands = _distinct(shlex.join(map(without_paths, run.command)) for run in runs if run.command)
    unrecorded = ["not recorded for single runs"] if any(not run.folder.origins() for run in finished) else []
    facts = [
        *(("Command", command) for command in commands),
        ("Runs", f"{len(finished)} of {len(runs)} finished"),
        ("Seeds", ", ".join(map(str, sorted({run.seed for run in runs})))),
        ("Steps", ", ".join(f"{steps:,}" for steps in sorted({run.summary["steps"] for run in finished}))),
        ("Commit", "; ".join(_distinct(origin["commit"] for origin in origins) + unrecorded)),
        ("Hardware", "; ".join(_distinct(origin["hardware"] for origin in origins) + unrecorded)),
    ]
    return [(name, text) for name, text in facts if text]


def _distinct(items: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(items))

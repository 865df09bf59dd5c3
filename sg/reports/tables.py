"""A report's tables, as plain text in cells."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from sg.reports.differences import CONFIDENCE, Comparison
from sg.reports.report import Report
from sg.reports.selection import Group, Score
from sg.reports.sources import UNSET
from sg.reports.words import in_a_sentence, key_title, metric_title

NOT_RUN = "not run"
OVER_SEEDS = "Mean ± sample standard deviation over n seeds."
PAIRED = f"Mean difference between runs with the same seed, and its {CONFIDENCE:.0%} t interval."


@dataclass
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    label_columns: int
    note: str = ""


def label(report: Report, group: Group, key: str) -> str:
    return report.shown(key, group.labels[key])


def name_of(report: Report, labels: dict[str, str], keys: Sequence[str]) -> str:
    shown = {key: report.shown(key, labels[key]) for key in keys}
    return ", ".join(
        value if key in ("variant", "method") else f"{key_title(key)}: {value}"
        for key, value in shown.items()
    )


def baseline_name(report: Report) -> str:
    return name_of(report, report.baseline, list(report.baseline))


def tables(report: Report) -> list[Table]:
    if report.columns is None:
        scores = [_flat(report)]
    else:
        scores = [_pivot(report, report.columns, metric) for metric in report.metrics]
    selected = [_selected(report)] if report.columns and report.tuned else []
    return scores + ([_differences(report)] if report.baseline else []) + selected


def _flat(report: Report) -> Table:
    header = [*map(key_title, [*report.keys, *report.tuned]), "n"]
    rows = [[*_labels(report, group), _count(group)] for group in report.groups]
    for metric in report.metrics:
        header += [metric_title(metric), *["Published"] * _is_published(report, metric)]
        for row, group in zip(rows, report.groups, strict=True):
            row += [_score(group, metric), *_published(report, group, metric)]
    return Table("Results", header, rows, len(report.keys) + len(report.tuned), OVER_SEEDS)


def _pivot(report: Report, columns: str, metric: str) -> Table:
    keys = [key for key in report.keys if key != columns]
    cells = {(tuple(g.labels[key] for key in keys), g.labels[columns]): g for g in report.groups}
    values = list(dict.fromkeys(value for _, value in cells))
    header = list(map(key_title, keys))
    for value in values:
        header += [report.shown(columns, value), *["Published"] * _is_published(report, metric)]
    rows = []
    lines = list(dict.fromkeys(line for line, _ in cells))
    with suppress(ValueError):  # names keep the sweep's order
        lines = sorted(lines, key=lambda line: list(map(float, line)))
    for line in lines:
        row = list(map(report.shown, keys, line))
        for value in values:
            group = cells.get((line, value), Group(dict(zip(keys, line, strict=True)) | {columns: value}, []))
            count = f" (n={_count(group)})" if group.score(metric) else ""
            row += [_score(group, metric) + count, *_published(report, group, metric)]
        rows.append(row)
    return Table(
        f"{metric_title(metric)} by {in_a_sentence(key_title(columns))}", header, rows, len(keys), OVER_SEEDS
    )


def _differences(report: Report) -> Table:
    header = [*map(key_title, report.keys), "Pairs", *map(metric_title, report.metrics)]
    rows = [
        [
            *(label(report, each.group, key) for key in report.keys),
            str(len(each.pairs())) if each.baseline else "no baseline",
            *(_difference(each, metric) for metric in report.metrics),
        ]
        for each in report.comparisons
    ]
    return Table(f"Difference from {baseline_name(report)}", header, rows, len(report.keys), PAIRED)


def _difference(comparison: Comparison, metric: str) -> str:
    if (difference := comparison.difference(metric)) is None:
        return UNSET
    mean, margin = difference.mean, difference.margin
    if math.isnan(mean):
        return "not finite"
    is_count = _is_count(comparison.group, metric)
    form = "+" * bool(mean or margin) + _form(max(abs(mean), margin or 0), is_count, digits=2)
    if margin is None or (margin == 0 and is_count):
        return f"{mean:{form}}"
    return f"{mean:{form}} [{mean - margin:{form}}, {mean + margin:{form}}]"


def _selected(report: Report) -> Table:
    rows = [_labels(report, group) for group in report.groups if group.finished]
    return Table(
        "Selected values", list(map(key_title, [*report.keys, *report.tuned])), rows, len(report.keys)
    )


def _labels(report: Report, group: Group) -> list[str]:
    tuned = [label(report, group, key) if group.finished else UNSET for key in report.tuned]
    return [*(label(report, group, key) for key in report.keys), *tuned]


def _count(group: Group) -> str:
    finished, planned = len(group.finished), len(group.runs)
    return str(finished) if finished == planned else f"{finished} of {planned}"


def _score(group: Group, metric: str) -> str:
    if not group.finished:
        failed = any(run.summary.get("status") == "failed" for run in group.runs)
        return f"{NOT_RUN} (failed)" if failed else NOT_RUN
    score = group.score(metric)
    return UNSET if score is None else _number(score, _is_count(group, metric))


def _number(score: Score, is_count: bool) -> str:
    if math.isnan(score.mean):
        return "not finite"
    form = _form(abs(score.mean), is_count)
    if score.deviation is None or (is_count and score.deviation == 0):
        return f"{score.mean:{form}}"
    return f"{score.mean:{form}} ± {score.deviation:{form}}"


def _form(size: float, is_count: bool, digits: int = 3) -> str:
    """Two decimals, or as many as the digits need."""
    if is_count:
        return ",.0f" if size >= 100 else ".3g"
    decimals = max(2, digits - 1 - math.floor(math.log10(size))) if size else 2
    return ".2e" if decimals > 6 or size >= 1e7 else ",.0f" if size >= 1000 else f".{decimals}f"


def _is_count(group: Group, metric: str) -> bool:
    return all(isinstance(run.summary.get(metric, 0), int) for run in group.finished)


def _is_published(report: Report, metric: str) -> bool:
    return report.published is not None and report.published.metric == metric


def _published(report: Report, group: Group, metric: str) -> list[str]:
    if report.published is None or report.published.metric != metric:
        return []
    value = report.published.value(group)
    return [UNSET if value is None else str(value)]

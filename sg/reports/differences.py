"""Differences from a baseline, seed by seed.

Runs with one seed share their batches and their first weights, so their noise largely cancels.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from sg.errors import UsageError, unknown
from sg.reports.selection import Group, Score
from sg.reports.sources import UNSET, Run

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Difference:
    mean: float
    margin: float | None  # half of the confidence interval, which one pair does not have


@dataclass
class Comparison:
    group: Group
    baseline: Group | None

    def pairs(self) -> list[tuple[Run, Run]]:
        theirs = {run.seed: run for run in self.baseline.finished} if self.baseline else {}
        return [(run, theirs[run.seed]) for run in self.group.finished if run.seed in theirs]

    def difference(self, metric: str) -> Difference | None:
        scored = [pair for pair in self.pairs() if all(metric in run.summary for run in pair)]
        values = [(ours.summary[metric], theirs.summary[metric]) for ours, theirs in scored]
        if not values:
            return None
        score = Score.of([None if None in pair else pair[0] - pair[1] for pair in values])
        if score.deviation is None:
            return Difference(score.mean, None)
        from scipy.special import stdtrit  # type: ignore[import-untyped]  # slow to import

        quantile = float(stdtrit(score.count - 1, (1 + CONFIDENCE) / 2))
        return Difference(score.mean, quantile * score.deviation / math.sqrt(score.count))


def baseline_labels(texts: Sequence[str], keys: Sequence[str]) -> dict[str, str]:
    """Each text is KEY=VALUE, or the name of a variant or a method."""
    named_by = "variant" if "variant" in keys else "method"
    pairs = (text.partition("=") for text in texts)
    return dict((key, value) if equals else (named_by, key) for key, equals, value in pairs)


def compare(groups: list[Group], keys: Sequence[str], labels: dict[str, str]) -> list[Comparison]:
    """Each other group with the baseline that agrees with it in the remaining keys."""
    for key, value in labels.items():
        if value not in (values := list(dict.fromkeys(group.labels[key] for group in groups))):
            raise unknown(f"{key} for the baseline:", value, values)
    baselines = [group for group in groups if labels.items() <= group.labels.items()]
    remaining = [key for key in keys if key not in labels]
    comparisons = []
    for group in groups:
        if labels.items() <= group.labels.items():
            continue
        matches = [
            each
            for each in baselines
            if all(each.labels[key] in (group.labels[key], UNSET) for key in remaining)
        ]
        closest = min(
            matches, key=lambda each: [each.labels[key] for key in remaining].count(UNSET), default=None
        )
        comparisons.append(Comparison(group, closest))
    if not any(comparison.baseline for comparison in comparisons):
        advice = f" Give --baseline KEY=VALUE also for those that may differ: {', '.join(remaining)}."
        raise UsageError(
            f"No other row agrees with the baseline in its other keys.{advice * bool(remaining)}"
        )
    return comparisons

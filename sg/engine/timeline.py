"""When each operation ran, as a Perfetto trace and as a picture."""

import json
from collections import deque
from collections.abc import Sequence
from itertools import starmap
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from sg.stages.schedule import Task

# The newest are kept, so that tracing a long run takes no more memory than a short one.
MAX_SPANS = 50_000
_PICTURED_STEPS = 12


class Span(NamedTuple):
    task: Task
    start: float
    end: float


class Timeline:
    def __init__(self, stage_names: Sequence[str]) -> None:
        self.stage_names = list(stage_names)
        self.spans: deque[Span] = deque(maxlen=MAX_SPANS)
        self.ranks: list[dict[str, float]] = []
        """With several ranks, each one's statistics."""

    def add(self, task: Task, start: float, end: float) -> None:
        self.spans.append(Span(task, start, end))

    def statistics(self) -> dict[str, dict[str, float]]:
        """For each stage: its share of the time when any stage worked, and how stale its lessons were.

        Staleness is the number of newer batches that the stage had begun when it learned from an older one.
        """
        working = _covered(self.spans)
        statistics = {}
        for index, name in enumerate(self.stage_names):
            spans = sorted(
                (span for span in self.spans if span.task.op.stage == index), key=lambda s: s.start
            )
            newest, ages = 0, []
            for task, _, _ in spans:
                newest = max(newest, task.batch)
                if task.op.lag:
                    ages.append(newest - task.batch)
            statistics[name] = {
                "busy_share": _covered(spans) / working if working else 0.0,
                "mean_staleness": fmean(ages or [0]),
                "max_staleness": max(ages, default=0),
            }
        return statistics

    def save(self, folder: str | Path) -> dict[str, dict[str, float]]:
        """Write trace.json and timeline.png, and return the statistics."""
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        statistics = self.statistics()
        (folder / "trace.json").write_text(
            json.dumps({"traceEvents": self._events(), "otherData": {"ranks": self.ranks}})
        )
        if self.spans:
            self._draw(folder / "timeline.png", statistics)
        return statistics

    def _events(self) -> list[dict[str, Any]]:
        origin = min((span.start for span in self.spans), default=0.0)
        events: list[dict[str, Any]] = [
            {"ph": "M", "name": "process_name", "pid": index + 1, "args": {"name": name}}
            for index, name in enumerate(self.stage_names)
        ]
        for task, start, end in self.spans:
            # Operations outside a stage's order may overlap its others, so they get a row of their own.
            where = {"pid": task.op.stage + 1, "tid": int(task.op.slack is not None)}
            when = {"ts": (start - origin) * 1e6, "dur": (end - start) * 1e6}
            events.append({"ph": "X", "name": task.op.name, "args": {"batch": task.batch}, **where, **when})
        return events

    def _draw(self, path: Path, statistics: dict[str, dict[str, float]]) -> None:
        from matplotlib import colormaps
        from matplotlib.figure import Figure

        newest = max(span.task.batch for span in self.spans)
        shown = [span for span in self.spans if span.task.batch > newest - _PICTURED_STEPS]
        origin = min(span.start for span in shown)
        shown = [span for span in self.spans if span.end > origin]
        figure = Figure(figsize=(11, 1.3 + 0.6 * len(self.stage_names)), layout="constrained")
        axes = figure.subplots()
        for task, start, end in shown:
            loose = task.op.slack is not None
            axes.barh(
                task.op.stage + (0.27 if loose else -0.12),
                (end - start) * 1e3,
                left=(start - origin) * 1e3,
                height=0.22 if loose else 0.5,
                color=colormaps["tab10"](task.batch % 10),
                edgecolor="white",
                linewidth=0.4,
            )
        labels = [
            f"{name}\nbusy {each['busy_share']:.0%}, staleness {each['mean_staleness']:.1f}"
            for name, each in statistics.items()
        ]
        axes.set_yticks(range(len(labels)), labels, parse_math=False)
        axes.set(xlabel="milliseconds", xlim=(0, None), ylim=(len(labels) - 0.5, -0.5))
        axes.set_title(
            "One colour for each batch. Thin bars are gradients that are applied later.", fontsize=10
        )
        if self.ranks:
            figure.set_figheight(figure.get_figheight() + 0.16 * len(self.ranks))
            figure.supxlabel("\n".join(starmap(_rank_line, enumerate(self.ranks))), fontsize=9)
        figure.savefig(path, dpi=130)


def _rank_line(rank: int, each: dict[str, float]) -> str:
    return (
        f"rank {rank}: peak {each['peak_memory_mb']:,.0f} MB, busy {each['busy_share']:.0%}, "
        f"sent {each['bytes_sent'] / 1e6:,.1f} MB in {each['transfers']:,} transfers"
    )


def _covered(spans: Sequence[Span] | deque[Span]) -> float:
    """The time during which at least one of `spans` ran."""
    total, reached = 0.0, float("-inf")
    for _, start, end in sorted(spans, key=lambda span: span.start):
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total

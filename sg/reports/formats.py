"""A report as text. Each format escapes what would turn a user's label into markup or a formula."""

import csv
import io
import re
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Column
from rich.table import Table as RichTable
from rich.text import Text

from sg.reports.differences import Comparison
from sg.reports.report import Report
from sg.reports.tables import NOT_RUN, label, tables

_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}"}
)
_MARKDOWN = re.compile(r"[\\`*\[\]<>|~&$!#]|(?<![^\W_])_|_(?![^\W_])")
_MINUS = re.compile(r"(?<![\w.])-(?=\d)")
_CSV_FACTS = {name: name.lower() for name in ("Command", "Commit", "Hardware", "Version")} | {
    name: f"{name.lower()}_settings" for name in ("Data", "Model", "Optimiser")
}
_NUMBER = re.compile(r"-?[\d.]+(e[-+]?\d+)?")


def terminal(report: Report) -> str:
    output = io.StringIO()
    console = Console(file=output, width=10_000, color_system=None)
    for table in tables(report):
        columns = [
            Column(Text(_one_line(name)), justify="left" if index < table.label_columns else "right")
            for index, name in enumerate(table.header)
        ]
        grid = RichTable(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
        for row in table.rows:
            grid.add_row(*(Text(_one_line(cell)) for cell in row))
        console.print(Text(_one_line(table.title)), grid, Text(table.note), "", sep="\n")
    facts = [f"{name}: {_one_line(text)}" for name, text in report.facts]
    return "\n".join([output.getvalue().rstrip(), "", *facts])


def markdown(report: Report, figures: Sequence[tuple[str, str]] = ()) -> str:
    """`figures` are captions with their files."""
    lines = []
    for table in tables(report):
        header, *rows = (list(map(_markdown, row)) for row in [table.header, *table.rows])
        rule = ["---" if index < table.label_columns else "---:" for index in range(len(header))]
        lines += [f"**{_markdown(table.title)}**", ""]
        lines += [*(f"| {' | '.join(row)} |" for row in [header, rule, *rows]), ""]
        lines += [table.note, ""] if table.note else []
    lines += [f"- {name}: {(_code if name == 'Command' else _markdown)(text)}" for name, text in report.facts]
    for caption, file in figures:
        lines += ["", f"![{_markdown(caption)}]({file})"]
    return "\n".join(lines) + "\n"


def latex(report: Report) -> str:
    lines = [
        r"% Needs \usepackage{booktabs}.",
        *(f"% {name}: {_one_line(text)}" for name, text in report.facts),
    ]
    for table in tables(report):
        header, *rows = (" & ".join(map(_latex, row)) + r" \\" for row in [table.header, *table.rows])
        alignment = ("l" * table.label_columns).ljust(len(table.header), "r")
        lines += [
            "",
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{_latex(f'{table.title}. {table.note}'.strip())}}}",
        ]
        lines += [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", header, r"\midrule", *rows]
        lines += [r"\bottomrule", r"\end{tabular}", r"\end{table}"]
    return "\n".join(lines) + "\n"


def spreadsheet(report: Report) -> str:
    """One row for each group, with unrounded numbers."""
    keys, published = [*report.keys, *report.tuned], report.published
    origins = {name: "; ".join(t for n, t in report.facts if n == name) for name in _CSV_FACTS}
    header = [*keys, "status", "n", "seeds"]
    header += [f"{metric}_{part}" for metric in report.metrics for part in ("mean", "std")]
    header += [f"{published.metric}_published"] if published else []
    if report.baseline:
        parts = ("difference", "difference_low", "difference_high")
        header += ["pairs", *(f"{metric}_{part}" for metric in report.metrics for part in parts)]
    comparisons = {id(each.group): each for each in report.comparisons}
    rows: list[Sequence[object]] = [[*header, *_CSV_FACTS.values()]]
    for group in report.groups:
        count = len(group.finished)
        status = NOT_RUN if not count else "finished" if count == len(group.runs) else "partial"
        row: list[object] = [
            label(report, group, key) if count or key in report.keys else None for key in keys
        ]
        row += [status, count, " ".join(str(run.seed) for run in group.finished)]
        for score in map(group.score, report.metrics):
            row += [score.mean, score.deviation] if score else [None, None]
        row += [published.value(group)] if published else []
        if report.baseline:
            row += _paired_cells(comparisons.get(id(group), Comparison(group, None)), report.metrics)
        rows.append([*row, *origins.values()])
    output = io.StringIO()
    csv.writer(output, lineterminator="\n").writerows(map(_never_a_formula, row) for row in rows)
    return output.getvalue()


def _paired_cells(comparison: Comparison, metrics: list[str]) -> list[object]:
    cells: list[object] = [len(comparison.pairs()) if comparison.baseline else None]
    for each in map(comparison.difference, metrics):
        cells.append(each.mean if each else None)
        if each and each.margin is not None:
            cells += [each.mean - each.margin, each.mean + each.margin]
        else:
            cells += [None, None]
    return cells


def _one_line(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _markdown(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", _one_line(text))


def _code(text: str) -> str:
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " * ("`" in text)
    return f"{fence}{padding}{_one_line(text)}{padding}{fence}"


def _latex(text: str) -> str:
    return _MINUS.sub("$-$", _one_line(text).translate(_LATEX))


def _never_a_formula(cell: object) -> object:
    if not isinstance(cell, str):
        return cell
    text = _one_line(cell)
    is_formula = (
        text.lstrip().startswith(("=", "+", "-", "@")) and text != "-" and not _NUMBER.fullmatch(text)
    )
    return f"'{text}" if is_formula else text

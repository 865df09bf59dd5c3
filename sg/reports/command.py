"""The command line of `sg.report`."""

import argparse
import logging
from collections.abc import Sequence
from pathlib import Path

from sg.reports.formats import latex, markdown, spreadsheet, terminal
from sg.reports.published import read_published
from sg.reports.report import build_report
from sg.runs.commands import exit_status
from sg.sweeps.terminal import show

log = logging.getLogger(__name__)
FORMATS = {"terminal": terminal, "markdown": markdown, "csv": spreadsheet, "latex": latex}


def report(arguments: Sequence[str]) -> int:
    options = _parser().parse_intermixed_args(arguments)

    def command() -> None:
        built = build_report(
            options.folders,
            columns=options.columns,
            metrics=options.metrics,
            published=read_published(options.published) if options.published else None,
            criterion=options.select,
            every_value=options.all,
            baseline=options.baseline,
        )
        show(FORMATS[options.format](built))
        if options.out:
            from sg.reports.files import write_files  # imports matplotlib

            log.info("Wrote %s in %s.", ", ".join(write_files(built, options.out)), options.out)

    return exit_status(command)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m sg.report", description="Tables and plots from run and sweep folders, over seeds."
    )
    add = parser.add_argument
    add("folders", nargs="+", type=Path, metavar="DIR", help="a sweep, a run, or a folder of them")
    add("-o", "--out", type=Path, metavar="DIR", help="write Markdown, CSV, LaTeX, HTML and figures here")
    add("--format", choices=FORMATS, default="terminal", help="of the table that is printed")
    add("--columns", metavar="KEY", help="one column for each value of this key, such as method or variant")
    add(
        "--metrics",
        type=lambda text: text.split(","),
        default=[],
        metavar="A,B",
        help="numbers of summary.json",
    )
    add(
        "--baseline",
        action="append",
        default=[],
        metavar="NAME",
        help="add paired differences from this variant or method, or from KEY=VALUE",
    )
    add("--published", type=Path, metavar="FILE.yaml", help="values to show beside ours")
    add("--select", metavar="METRIC", help="what decides among tuned values: val_error, or max:val_NAME")
    add("--all", action="store_true", help="show every value of the tuning keys, not only the best")
    return parser

"""`python -m sg.sweep [SWEEP.yaml] [overrides]`: many runs, and then their table."""

import sys
from pathlib import Path

from sg.reports.formats import terminal
from sg.reports.report import build_report
from sg.sweeps.command import sweep


def results_table(folder: Path) -> str:
    return terminal(build_report([folder]))


if __name__ == "__main__":
    sys.exit(sweep(sys.argv[1:], results_table))

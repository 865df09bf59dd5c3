"""`python -m sg.report DIR...`: tables and plots from run and sweep folders."""

import sys

from sg.reports.command import report

if __name__ == "__main__":
    sys.exit(report(sys.argv[1:]))

"""`python -m sg.cuts [overrides]`: where the configured model can be cut."""

import sys

from sg.runs.commands import cuts

if __name__ == "__main__":
    sys.exit(cuts(sys.argv[1:]))

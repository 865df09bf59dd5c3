"""`python -m sg.sweep [SWEEP.yaml] [overrides]`: many runs."""

import sys

from sg.sweeps.command import sweep

if __name__ == "__main__":
    sys.exit(sweep(sys.argv[1:]))

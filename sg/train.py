"""`python -m sg.train +experiment=NAME [overrides]`: one run."""

import sys

from sg.runs.commands import train

if __name__ == "__main__":
    sys.exit(train(sys.argv[1:]))

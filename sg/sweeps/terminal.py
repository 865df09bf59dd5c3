"""Output of the commands."""

import sys


def show(text: str) -> None:
    """Print, also where the terminal cannot show every character."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.rstrip().encode(encoding, "replace").decode(encoding))

"""The errors that sg raises on purpose. Importing this module does not import torch."""

import difflib
from collections.abc import Iterable


class UsageError(ValueError):
    """A mistake that the user can fix. Commands print it without a traceback."""


class LeakError(UsageError):
    """True gradients would cross a cut by a skip path or a shared parameter."""


class StageError(RuntimeError):
    """A stage failed while training. The original exception is the cause."""


class NonFiniteError(StageError):
    """A loss or a synthetic gradient became infinite or NaN."""


def unknown(kind: str, name: str, valid: Iterable[str]) -> UsageError:
    """The error for a misspelt name, with the nearest valid ones."""
    choices = list(valid)
    nearest = difflib.get_close_matches(name, choices, n=5, cutoff=0.5)
    if nearest:
        return UsageError(f"Unknown {kind} '{name}'. Did you mean: {', '.join(nearest)}?")
    more = ", ..." if len(choices) > 20 else ""
    return UsageError(f"Unknown {kind} '{name}'. Choose from: {', '.join(choices[:20])}{more}")

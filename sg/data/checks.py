"""Limits, and the checks that enforce them."""

import warnings
from numbers import Integral
from pathlib import Path

import psutil

from sg.errors import UsageError

MAX_CLASSES = 1_000_000


def require_integer(what: str, value: object, low: int, high: int | None = None) -> None:
    is_integer = isinstance(value, Integral) and not isinstance(value, bool)
    if not is_integer or int(value) < low or (high is not None and int(value) > high):  # type: ignore[call-overload]
        allowed = f"of at least {low}" if high is None else f"from {low} to {high}"
        raise UsageError(f"{what} must be a whole number {allowed}, not {value!r}.")


def require_boolean(what: str, value: object) -> None:
    if not isinstance(value, bool):
        raise UsageError(f"{what} must be true or false, not {value!r}.")


def require_memory(what: str, size: int) -> None:
    """Refuse `size` bytes before they are allocated."""
    limit = psutil.virtual_memory().total // 2
    if size > limit:
        raise UsageError(
            f"{what} needs {size / 2**30:,.1f} GiB. "
            f"The limit is half of this machine's memory, {limit / 2**30:,.1f} GiB."
        )


def non_standard_name(name: str, source: Path) -> str:
    """The label for well-formed files that are not the published ones, so that no result claims to be."""
    label = f"Non-standard data in {name}'s format"
    warnings.warn(
        f"{source} does not hold the published {name}. Results are labelled '{label}'.", stacklevel=2
    )
    return label


def require_timeout(timeout: object) -> None:
    if not isinstance(timeout, int | float) or not 0 < timeout <= 86_400:
        raise UsageError(f"data.timeout must be above 0 and at most 86,400 seconds, not {timeout!r}.")

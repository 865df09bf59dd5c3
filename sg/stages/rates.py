"""Applies a schedule's factor to an optimiser's learning rates, and follows what the user sets there."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from sg.errors import UsageError

Group = dict[str, Any]

NO_RATE = (
    "The optimiser has no learning rate (lr=None), so neither lr_schedule nor a factor on a predictor's rate "
    "can apply. Give it an lr, or leave those out: in a run, with lr_schedule.kind=constant and no warmup."
)


@dataclass(slots=True)
class _Rate:
    group: Group
    base: float | None
    """The rate at a factor of 1. None if the optimiser works out its own."""
    written: Any = None
    version: int = 0

    def is_unchanged(self, group: Group) -> bool:
        rate = group.get("lr")
        same = group is self.group and rate is self.written
        return same and not (type(rate) is Tensor and rate._version != self.version)

    def write(self, factor: float) -> None:
        if self.base is None:
            self.written = None
            _require_no_factor(factor)
        elif isinstance(self.written, Tensor):
            # In place, since a CUDA graph holds its address.
            self.group["lr"] = self.written.fill_(self.base * factor)
            self.version = self.written._version
        else:
            self.group["lr"] = self.written = self.base * factor


class Rates:
    """A rate that the user sets holds as it is, and later factors scale it relative to the one in force."""

    def __init__(self, groups: list[Group], rate_factor: float) -> None:
        self._rates = [_Rate(group, _base(group, 1.0), group.get("lr")) for group in groups]
        self.factor, self._edits = 1.0, 0
        for rate in self._rates:
            if rate.base is None:
                _require_no_factor(rate_factor)
            else:
                rate.base *= rate_factor
            rate.write(1.0)

    def set_factor(self, groups: list[Group], factor: float) -> None:
        self.follow(groups)
        if factor != self.factor:
            for rate in self._rates:
                rate.write(factor)
            self.factor = factor

    def follow(self, groups: list[Group]) -> None:
        """Take over the rates and groups that the user has changed."""
        if self._is_edited(groups):
            self._edits += 1
            self._rates = [self._followed(group) for group in groups]
            for rate in self._rates:
                rate.write(self.factor)

    def rebind(self, groups: list[Group]) -> None:
        """Go on with the same rates in the groups that loading a state has made."""
        for rate, group in zip(self._rates, groups, strict=True):
            rate.group, rate.written = group, group.get("lr")
            rate.write(self.factor)

    def edits(self, groups: list[Group]) -> int:
        return self._edits + self._is_edited(groups)

    def _is_edited(self, groups: list[Group]) -> bool:
        return len(groups) != len(self._rates) or not all(map(_Rate.is_unchanged, self._rates, groups))

    def _followed(self, group: Group) -> _Rate:
        old = next((rate for rate in self._rates if rate.group is group), None)
        if old is not None and old.is_unchanged(group):
            return old
        tensor = old.written if old is not None and isinstance(old.written, Tensor) else None
        return _Rate(group, _base(group, self.factor), group.get("lr") if tensor is None else tensor)


def _base(group: Group, factor: float) -> float | None:
    return None if group.get("lr") is None else float(group["lr"]) / (factor or 1.0)


def _require_no_factor(factor: float) -> None:
    if factor != 1:
        raise UsageError(NO_RATE)

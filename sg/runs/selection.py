"""Choosing a run's best step, and stopping early. Both follow from its rows of metrics alone."""

import math
from collections.abc import Collection

from sg.errors import UsageError, unknown
from sg.runs.config.schema import Train
from sg.runs.folder import Row


class Selection:
    """`metrics` names the scores that a validation can give. It is empty without validation data."""

    def __init__(self, train: Train, metrics: Collection[str]) -> None:
        self._patience = train.patience
        self.best: Row | None = None
        self._since_best = 0
        direction, _, name = (train.criterion or "").rpartition(":")
        self._sign = -1 if direction == "max" else 1
        self._automatic, self._metric = name == "auto", name
        if name and not metrics and (train.patience or not self._automatic):
            raise UsageError("train.patience and train.select_by need validation data. Set data.val_size.")
        if name and not self._automatic and name.removeprefix("val_") not in metrics:
            raise unknown("train.select_by", name, [f"val_{each}" for each in metrics])

    def metric(self, row: Row) -> str:
        if self._automatic:
            return "val_error" if "val_error" in row else "val_loss"
        return self._metric

    def add(self, row: Row) -> bool:
        """Take the next row. Whether it is the best so far; of equal ones, the first is."""
        if not self._metric or "val_loss" not in row:
            return False
        if self.metric(row) not in row:
            raise UsageError(f"These labels give no {self._metric}. Choose another train.select_by.")
        self._since_best += 1
        if self.best is None or self._cost(row) < self._cost(self.best):
            self.best, self._since_best = row, 0
        return self.best is row

    @property
    def out_of_patience(self) -> bool:
        return self._patience is not None and self._since_best >= self._patience

    def _cost(self, row: Row) -> float:
        score = row[self.metric(row)]
        return self._sign * score if score is not None and math.isfinite(score) else math.inf

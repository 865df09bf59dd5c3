"""The metric that decides among tuned values. It is never a test score."""

from dataclasses import dataclass
from typing import Self

from sg.errors import UsageError


@dataclass(frozen=True)
class Criterion:
    metric: str
    maximize: bool = False

    @classmethod
    def parse(cls, text: str) -> Self:
        metric = text.removeprefix("max:")
        if not metric.startswith("val_"):
            raise UsageError(
                f"Selection takes a validation metric, as val_error or max:val_NAME, not '{text}'."
            )
        return cls(metric, metric != text)

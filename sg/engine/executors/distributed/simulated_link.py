"""When a packet would arrive over a slower link."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sg.errors import UsageError, unknown


@dataclass
class SimulatedLink:
    """One direction between two ranks. Packets leave one after another, and then fly for `latency_ms`."""

    latency_ms: float = 0.0
    megabits: float | None = None
    _free_at = 0.0

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any] | None, timeout: float) -> "SimulatedLink | None":
        if not isinstance(settings, Mapping | None):
            raise UsageError(f"executor.link needs the keys latency_ms and megabits, not {settings!r}.")
        for key in set(settings or ()) - {"latency_ms", "megabits"}:
            raise unknown(
                "key", f"executor.link.{key}", ["executor.link.latency_ms", "executor.link.megabits"]
            )
        link = cls(**(settings or {}))
        if type(link.latency_ms) not in (int, float) or not 0 <= link.latency_ms < 1e3 * timeout:
            raise UsageError(
                f"executor.link.latency_ms must be from 0 to below executor.timeout, not {link.latency_ms!r}."
            )
        speed = link.megabits
        if speed is not None and (type(speed) not in (int, float) or not 0 < speed < math.inf):
            raise UsageError(f"executor.link.megabits must be above 0, or null for no limit, not {speed!r}.")
        return link if link.latency_ms or speed else None

    def arrival(self, posted: float, size: int) -> float:
        sending = 8 * size / (1e6 * self.megabits) if self.megabits else 0.0
        self._free_at = max(self._free_at, posted) + sending
        return self._free_at + self.latency_ms / 1e3

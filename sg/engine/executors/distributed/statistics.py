"""What each rank has done in its jobs, and the delay that would hide the link."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass

import torch

Statistics = dict[str, float]


@dataclass
class Meter:
    """Sums over this rank's jobs. Bytes are those of the tensors in messages and averaged gradients."""

    steps: int = 0
    seconds: float = 0.0
    busy_seconds: float = 0.0
    bytes_sent: int = 0
    transfers: int = 0

    def sent(self, size: int) -> None:
        self.bytes_sent += size
        self.transfers += 1

    def statistics(self, device: torch.device) -> Statistics:
        return {
            "peak_memory_mb": round(_peak_bytes(device) / 1e6, 1),
            "busy_share": self.busy_seconds / self.seconds if self.seconds else 0.0,
            "busy_ms_per_step": 1e3 * self.busy_seconds / max(self.steps, 1),
            "bytes_sent": self.bytes_sent,
            "transfers": self.transfers,
        }


def hiding_delay(round_trip_ms: float, ranks: Sequence[Statistics]) -> int:
    """The steps of the slowest rank that fill a round trip, and one for the next stage's own work."""
    return math.ceil(round_trip_ms / max(each["busy_ms_per_step"] for each in ranks)) + 1


def _peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

"""Follows how each synthetic gradient agrees with its target, and says when one is useless."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean, median

log = logging.getLogger(__name__)

WINDOW = 100
"""How many targets a verdict rests on. A cut's first window is left to its predictor to learn in."""
_LEAST_COSINE, _LARGEST_RATIO = 0.01, 100.0


class Monitor:
    def __init__(self) -> None:
        self._recent: dict[str, list[tuple[float, float]]] = defaultdict(list)
        self._warned: set[str] = set()

    def observe(self, cut: str, cosines: Sequence[float], ratios: Sequence[float]) -> None:
        recent = self._recent[cut]
        for pair in zip(cosines, ratios, strict=True) if cut not in self._warned else ():
            recent.append(pair)
            if len(recent) == 2 * WINDOW:
                del recent[:WINDOW]
                self._judge(cut, fmean(each for each, _ in recent), median(each for _, each in recent))

    def observe_metrics(self, cuts: Sequence[str], metrics: Mapping[str, Sequence[float]]) -> None:
        for cut in cuts:
            self.observe(cut, *(metrics.get(name, ()) for name in metric_names(cut)))

    def _judge(self, cut: str, cosine: float, ratio: float) -> None:
        if cut not in self._warned and (cosine < _LEAST_COSINE or ratio > _LARGEST_RATIO):
            self._warned.add(cut)
            log.warning(
                f"The synthetic gradient at cut '{cut}' is of no use: over {WINDOW} steps its cosine with "
                f"its target was {cosine:.3f}, and its norm {ratio:.3g} times the target's. Try a critic "
                "under your loss, one with blocks, another rate for the predictor, or another cut."
            )


def metric_names(cut: str) -> tuple[str, str]:
    return f"cut/{cut}/target_cosine", f"cut/{cut}/target_norm_ratio"

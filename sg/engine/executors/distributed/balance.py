"""Which rank runs which stages."""

from collections.abc import Sequence
from itertools import accumulate


def owners_of(costs: Sequence[float], ranks: int) -> list[int]:
    """Each stage's rank: runs of neighbours, none empty, with the costliest run as cheap as it can be."""
    # One more for each stage, so that stages whose cost is unknown are shared out by their number.
    before = [0.0, *accumulate(cost + 1 for cost in costs)]
    best = {end: (before[end], [0] * end) for end in range(1, len(before))}
    for rank in range(1, ranks):
        extended = {}
        for end in range(rank + 1, len(before)):
            load, start = min((max(best[at][0], before[end] - before[at]), at) for at in range(rank, end))
            extended[end] = load, best[start][1] + [rank] * (end - start)
        best = extended
    return best[len(costs)][1]

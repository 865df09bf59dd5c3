"""Keeps PyTorch's idle threads from spinning while other programs want the cores.

GNU OpenMP's threads spin for milliseconds at each barrier. That is fastest on free cores. On shared ones,
each spins away the time that its partner needs, and a step takes fifty times as long. OpenMP reads its
settings when it is loaded, but it all but stops spinning whenever it has more threads than there are cores.
So an idle team is kept for as long as the cores are shared. No result depends on it.
"""

import ctypes
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

_INTERVAL = 0.05
_BUSY_SHARE = 0.15
"""Of the time that this process's threads want a core, the share that they wait for one."""
_CALM_INTERVALS = 10
_TORCH_LIBRARY = Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"
_TASKS = Path("/proc/self/task")


def share_cores() -> None:
    """From now on, unless there is one thread, or the user has told OpenMP how to wait."""
    if torch.get_num_threads() > 1 and os.environ.keys().isdisjoint({"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"}):
        _start_watching(os.getpid())


@cache
def _start_watching(process: int) -> None:
    # The symbol is found among the libraries that PyTorch's own has loaded.
    is_linux = _TASKS.is_dir() and _TORCH_LIBRARY.exists()
    if is_linux and (parallel := getattr(ctypes.CDLL(str(_TORCH_LIBRARY)), "GOMP_parallel", None)):
        threading.Thread(target=_watch, args=[parallel], name="sg-contention", daemon=True).start()


def _watch(parallel: Callable[..., None]) -> None:
    busy = _busy_intervals()

    def hold_idle_team() -> None:
        parallel(ctypes.CDLL(None).getpid, None, (os.cpu_count() or 1) + 1, 0)
        while any(next(busy) for _ in range(_CALM_INTERVALS)):
            pass

    for is_busy in busy:
        if is_busy:
            # A team lasts as long as the thread that made it.
            holder = threading.Thread(target=hold_idle_team, name="sg-idle-team", daemon=True)
            holder.start()
            holder.join()


def _busy_intervals() -> Iterator[bool]:
    before = _scheduler_times()
    while True:
        time.sleep(_INTERVAL)
        now = _scheduler_times()
        ran, waited = (
            sum(now[task][kind] - before[task][kind] for task in now.keys() & before) for kind in (0, 1)
        )
        before = now
        yield waited > _BUSY_SHARE * max(ran + waited, 1e9 * _INTERVAL)


def _scheduler_times() -> dict[str, list[int]]:
    """For each thread, the nanoseconds that it has run, and those that it has waited for a core."""
    times = {}
    for task in _TASKS.iterdir():
        with suppress(OSError):  # it has ended
            times[task.name] = list(map(int, (task / "schedstat").read_text().split()))
    return times

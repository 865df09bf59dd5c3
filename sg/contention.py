"""Keeps PyTorch's idle threads from spinning while other programs want the cores.

GNU OpenMP's threads spin for milliseconds at each barrier. That is fastest on free cores. On shared ones,
each spins away the time that its partner needs, and a step takes fifty times as long. OpenMP reads its
settings when it is loaded, but it all but stops spinning whenever it has more threads than there are cores.
So an idle team is kept for as long as the cores are shared. No result depends on it.
"""

import ctypes
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

import psutil
import torch

_INTERVAL = 0.1
_TOLERATED_CORES = 0.4
"""By how much the threads and other programs together may exceed the cores."""
_CALM_INTERVALS = 10
_TORCH_LIBRARY = Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"


def share_cores() -> None:
    """From now on, unless there is one thread, or the user has told OpenMP how to wait."""
    if torch.get_num_threads() > 1 and os.environ.keys().isdisjoint({"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"}):
        _start_watching(os.getpid(), torch.get_num_threads())


@cache
def _start_watching(process: int, threads: int) -> None:
    # The symbol is found among the libraries that PyTorch's own has loaded.
    is_linux = sys.platform == "linux" and _TORCH_LIBRARY.exists()
    if is_linux and (parallel := getattr(ctypes.CDLL(str(_TORCH_LIBRARY)), "GOMP_parallel", None)):
        threading.Thread(target=_watch, args=[parallel, threads], name="sg-contention", daemon=True).start()


def _watch(parallel: Callable[..., None], threads: int) -> None:
    busy = _busy_intervals(threads)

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


def _busy_intervals(threads: int) -> Iterator[bool]:
    cores = os.sched_getaffinity(0)
    now, used = time.monotonic(), _seconds_of_others(cores)
    while True:
        time.sleep(_INTERVAL)
        then, used_then, now, used = now, used, time.monotonic(), _seconds_of_others(cores)
        yield threads + (used - used_then) / (now - then) > len(cores) + _TOLERATED_CORES


def _seconds_of_others(cores: set[int]) -> float:
    """For how long other processes have run on these cores."""
    times = (each for core, each in enumerate(psutil.cpu_times(percpu=True)) if core in cores)
    return sum(each.user + each.nice + each.system for each in times) - time.process_time()

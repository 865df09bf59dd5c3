import os
import subprocess
import sys

import pytest

PROGRAM = """
import os, time, torch
from sg import contention

def count_when(holds):
    deadline = time.monotonic() + 60
    while not holds(count := len(os.listdir("/proc/self/task"))) and time.monotonic() < deadline:
        time.sleep(0.01)
    return count

def scheduler_times(times=[0, 0]):
    times[is_shared] += 10**9
    return {"1": list(times)}

is_shared, contention._scheduler_times = False, scheduler_times
torch.set_num_threads(2)
contention.share_cores()
time.sleep(0.2)
calm, is_shared = count_when(bool), True
assert count_when(lambda count: count > calm + os.cpu_count()) > calm + os.cpu_count()
is_shared = False
assert count_when(lambda count: count == calm) == calm
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it works through Linux's scheduler and GNU OpenMP")
def test_an_idle_team_outnumbers_the_cores_only_while_they_are_shared():
    environment = {key: each for key, each in os.environ.items() if "OMP_" not in key}
    subprocess.run([sys.executable, "-c", PROGRAM], env=environment, check=True)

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

def seconds_of_others(cores, used=[0]):
    used[0] += 10**6 * is_shared
    return used[0]

is_shared, contention._seconds_of_others = False, seconds_of_others
contention._TOLERATED_CORES = 2  # on one core too
torch.set_num_threads(2)
contention.share_cores()
time.sleep(0.2)
calm, is_shared = count_when(bool), True
assert count_when(lambda count: count > calm + os.cpu_count()) > calm + os.cpu_count()
is_shared = False
assert count_when(lambda count: count == calm) == calm
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it works through GNU OpenMP")
def test_an_idle_team_outnumbers_the_cores_only_while_they_are_shared():
    environment = {key: each for key, each in os.environ.items() if "OMP_" not in key}
    subprocess.run([sys.executable, "-c", PROGRAM], env=environment, check=True)

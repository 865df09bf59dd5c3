"""Time sg, pipelining and DistributedDataParallel on two hosts with a slow link. Run it as root.

It needs Debian's iproute2, vde-switch and vde-wirefilter. docs/scaling-out.md explains the method.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from slow_link_network import ADDRESSES, INTERFACES, TOOLS, started, two_hosts

from sg.data import mnist

Results = dict[str, dict[str, Any]]


def delays_to_try(link_ms: float) -> list[int]:
    """Each step of delay hides one step, of a few milliseconds, of the round trip."""
    middle = 4 + round(0.6 * link_ms)
    return [middle // 2, middle, 2 * middle]


def measure(link_ms: float, seconds: float) -> Results:
    cores = sorted(os.sched_getaffinity(0))
    trainers = [sys.executable, str(Path(__file__).with_name("slow_link_trainers.py"))]
    arguments = [str(each) for each in (seconds, *delays_to_try(link_ms))]
    with two_hosts(link_ms) as hosts, ExitStack() as stack:
        ranks = []
        for rank, host in enumerate(hosts):
            environment = os.environ | {
                "RANK": str(rank),
                "WORLD_SIZE": "2",
                "MASTER_ADDR": ADDRESSES[0],
                "MASTER_PORT": "29500",
                "GLOO_SOCKET_IFNAME": INTERFACES[rank],
                "OMP_NUM_THREADS": "1",
                "TORCH_CPP_LOG_LEVEL": "ERROR",  # these hosts have no names, which it warns about
            }
            command = ["taskset", "-c", str(cores[rank]), *trainers, *arguments]
            ranks.append(
                stack.enter_context(started(host, *command, env=environment, stdout=subprocess.PIPE))
            )
        output, _ = ranks[0].communicate(timeout=300 + 20 * seconds)
        if ranks[0].returncode:
            sys.exit(f"Training failed at {link_ms:g} ms.")
        return json.loads(output)


def table(measured: dict[float, Results]) -> str:
    lines = [
        "| One-way delay | System | Settings | Samples/s | Kept | Steps | Seconds | Test accuracy |",
        "|---:|---|---|---:|---:|---:|---:|---:|",
    ]
    first, notes = next(iter(measured.values())), [""]
    for link_ms, results in measured.items():
        for system, run in results.items():
            settings = ", ".join(f"{name}={value}" for name, value in run["settings"].items())
            speed = run["samples_per_second"]
            lines.append(
                f"| {link_ms:g} ms | {system} | {settings} | {speed:,.0f} "
                f"| {speed / first[system]['samples_per_second']:.0%} | {run['steps']:,} "
                f"| {run['seconds']:.1f} | {100 - run['test_error']:.2f}% |"
            )
        ours, *peers = (run["samples_per_second"] for run in results.values())
        tried = "; ".join(
            f"{run['settings']['delay']}: {run['samples_per_second']:,.0f}, {run['val_error']:.2f}%"
            for run in results["sg"]["tried"]
        )
        notes.append(
            f"- At {link_ms:g} ms sg runs {ours / max(peers):.1f}x the faster peer. "
            f"Its delays (samples/s, validation error): {tried}."
        )
    return "\n".join(lines + notes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ms", type=float, nargs="+", default=[0, 5, 20], help="the link's one-way delays")
    parser.add_argument("--seconds", type=float, default=7, help="roughly how long each training run takes")
    options = parser.parse_args()
    if not (all(0 <= each <= 200 for each in options.ms) and 0 < options.seconds <= 600):
        parser.error("--ms must be from 0 to 200, and --seconds above 0 and at most 600")
    if missing := [tool for tool in (*TOOLS, "taskset") if not shutil.which(tool)]:
        parser.error(f"install {', '.join(missing)} first")
    if os.geteuid() or len(os.sched_getaffinity(0)) < 2:
        parser.error("making two hosts needs root and two cores")
    mnist()  # the hosts cannot download it
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the namespaces are removed
    measured = {}
    for link_ms in options.ms:
        print(f"Measuring at {link_ms:g} ms ...", file=sys.stderr)
        measured[link_ms] = measure(link_ms, options.seconds)
    print(table(measured))


if __name__ == "__main__":
    main()

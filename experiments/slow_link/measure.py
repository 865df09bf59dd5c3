"""Time each system to the target on two hosts with a slow link, and write measured.json. Run it as root.

It needs iproute2 and /dev/net/tun. Each rank is pinned to a core, and under `taskset -c N` both share one.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from network import ADDRESSES, INTERFACES, packet_counts, started, two_hosts
from rank import SYSTEMS
from task import data

HERE = Path(__file__).parent
MEGABITS, PEERS = 200, ("pipelining", "DDP")


def results_on(hosts: list[str], *job: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    cores = sorted(os.sched_getaffinity(0))
    with ExitStack() as stack:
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
            command = [
                "taskset",
                "-c",
                str(cores[rank % len(cores)]),
                sys.executable,
                str(HERE / "rank.py"),
                json.dumps(job),
            ]
            ranks.append(
                stack.enter_context(started(host, *command, env=environment, stdout=subprocess.PIPE))
            )
        for line in ranks[0].stdout or ():
            print(line.decode().strip(), file=sys.stderr)
            yield json.loads(line)
        if ranks[0].wait():
            sys.exit("Training failed.")


def table(measured: dict[str, Any]) -> str:
    lines = [
        "| One-way delay | System | Batch | Delay | Codec | Steps | Loss | Seconds | Against the faster peer "
        "| Step, ms | Simulated |",
        "|---:|---|---:|---:|---|---:|---:|---:|---:|---:|---:|",
    ]
    for ms, link in measured.items():
        runs = link["systems"]
        peer = min((runs[name]["seconds"] for name in PEERS if runs.get(name, {}).get("reached")), default=0)
        for name, run in runs.items():
            tuned, simulated = run["tuned"], run.get("simulated_step_ms")
            label = (
                ", ".join(filter(None, [name, run.get("schedule")]))
                if name in PEERS
                else f"sg: {tuned['method']}"
            )
            cells = [
                f"{ms} ms",
                label,
                tuned["batch"],
                tuned["delay"] or "",
                run["codec"] or "none",
                tuned["steps"],
                f"{run['loss']:.3f}",
                f"{run['seconds']:.1f}",
                f"{peer / run['seconds']:.2f}x" if run["reached"] else "missed the target",
                f"{1e3 * run['seconds'] / tuned['steps']:.1f}",
                f"{simulated:.1f}" if simulated else "",
            ]
            lines.append(f"| {' | '.join(map(str, cells))} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ms", type=int, nargs="*", default=[50, 5, 0], help="the link's one-way delays")
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS))
    parser.add_argument("--out", type=Path, default=HERE / "measured.json", help="its other results are kept")
    options = parser.parse_args()
    if missing := [tool for tool in ("ip", "tc", "sysctl", "taskset") if not shutil.which(tool)]:
        parser.error(f"install {', '.join(missing)} first")
    if options.ms and os.geteuid():
        parser.error("making two hosts needs root")
    data()  # the hosts cannot download it
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the namespaces are removed
    measured = json.loads(options.out.read_text()) if options.out.exists() else {}
    for ms in options.ms:
        link = measured.setdefault(str(ms), {"systems": {}, "packets": []})
        link["cores"] = min(2, len(os.sched_getaffinity(0)))
        with two_hosts(ms, MEGABITS) as hosts:
            runs = dict(results_on(hosts, "shaped", options.systems))
            link["packets"].append(packet_counts(hosts))
        with two_hosts(0, None) as hosts:
            for name, result in results_on(
                hosts, "simulated", {"latency_ms": ms, "megabits": MEGABITS}, runs
            ):
                runs[name] |= result
        link["systems"] |= runs
        options.out.write_text(json.dumps(measured, indent=1) + "\n")
    print(table(measured))


if __name__ == "__main__":
    main()

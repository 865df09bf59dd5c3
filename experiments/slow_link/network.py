"""Two hosts on this machine: network namespaces with no route outside, joined by a slow link.

The kernel's token bucket limits the rate. Not every kernel has netem, so the delay comes from this file, run
as a relay between two TUN devices. Its queue has no bound, and so it loses nothing.
"""

import fcntl
import json
import os
import select
import struct
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

ADDRESSES = ("10.77.0.1", "10.77.0.2")
INTERFACES = ("wire0", "wire1")
_MTU = 16_000
_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001
# A window that fills the link, and that stays open while a trainer computes.
_TCP = (
    "congestion_control=reno",
    "slow_start_after_idle=0",
    "wmem=4096 4194304 16777216",
    "rmem=4096 4194304 16777216",
)


@contextmanager
def started(host: str, *command: str, **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(["ip", "netns", "exec", host, *command], **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def two_hosts(delay_ms: float, megabits: float | None) -> Iterator[list[str]]:
    """The namespaces' names. The delay and the rate are for each direction."""
    hosts = [f"sg-{os.getpid()}-{index}" for index in range(2)]
    with ExitStack() as stack:
        for host in hosts:
            _run("ip", "netns", "add", host)
            stack.callback(_run, "ip", "netns", "delete", host)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        relay = stack.enter_context(started(hosts[0], sys.executable, __file__, str(delay_ms), **pipes))
        if not (relay.stdout and relay.stdout.readline()):
            raise OSError("The relay could not make its TUN devices.")
        _run("ip", "-n", hosts[0], "link", "set", INTERFACES[1], "netns", hosts[1])
        for host, interface, address in zip(hosts, INTERFACES, ADDRESSES, strict=True):
            _run("ip", "-n", host, "address", "add", f"{address}/24", "dev", interface)
            _run("ip", "-n", host, "link", "set", interface, "mtu", str(_MTU), "txqueuelen", "10000", "up")
            _run("ip", "-n", host, "link", "set", "lo", "up")
            _run("ip", "netns", "exec", host, "sysctl", *(f"net.ipv4.tcp_{each}" for each in _TCP))
            if megabits:
                bucket = ["tbf", "rate", f"{megabits}mbit", "burst", str(2 * _MTU), "limit", "100mb"]
                _run("tc", "-n", host, "qdisc", "add", "dev", interface, "root", *bucket)
        yield hosts


def packet_counts(hosts: list[str]) -> dict[str, int]:
    """Over both directions, as the kernel counted them."""
    sent = dropped = 0
    for host, interface in zip(hosts, INTERFACES, strict=True):
        (link,) = json.loads(_run("ip", "-n", host, "-json", "-stats", "link", "show", interface))
        queues = json.loads(_run("tc", "-n", host, "-json", "-stats", "qdisc", "show", "dev", interface))
        sent += link["stats64"]["tx"]["packets"]
        dropped += sum(link["stats64"][way]["dropped"] for way in ("tx", "rx"))
        dropped += sum(queue["drops"] for queue in queues)
    return {"sent": sent, "dropped": dropped}


def _run(*command: str) -> bytes:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout


def _relay(delay: float) -> None:
    """Ends with its input, so it cannot outlive the process that started it."""
    ends = [os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK) for _ in INTERFACES]
    for end, name in zip(ends, INTERFACES, strict=True):
        fcntl.ioctl(end, _TUNSETIFF, struct.pack("16sH", name.encode(), _TUN_WITHOUT_HEADER))
    print("ready", flush=True)
    other, flying = dict(zip(ends, reversed(ends), strict=True)), deque[tuple[float, int, bytes]]()
    while True:
        patience = max(0, flying[0][0] - time.monotonic()) if flying else None
        for end in select.select([*ends, 0], [], [], patience)[0]:
            if end == 0:
                return
            with suppress(BlockingIOError):
                while packet := os.read(end, _MTU):
                    # IPv4 only: an interface announces itself over IPv6 before the other is up.
                    if packet[0] >> 4 == 4:
                        flying.append((time.monotonic() + delay, other[end], packet))
        while flying and flying[0][0] <= time.monotonic():
            os.write(*flying.popleft()[1:])


if __name__ == "__main__":
    _relay(float(sys.argv[1]) / 1e3)

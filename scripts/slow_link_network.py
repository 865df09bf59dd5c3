"""Two hosts on this machine: network namespaces with no route outside, joined by a delaying link."""

import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

ADDRESSES = ("10.77.0.1", "10.77.0.2")
INTERFACES = ("wire0", "wire1")
TOOLS = ("ip", "vde_switch", "wirefilter")


@contextmanager
def started(host: str, *command: str, **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(["ip", "netns", "exec", host, *command], **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def two_hosts(delay_ms: float) -> Iterator[list[str]]:
    """The namespaces' names. The delay is for each direction."""
    hosts = [f"sg-{os.getpid()}-{index}" for index in range(2)]
    with ExitStack() as stack:
        for host in hosts:
            _ip("netns", "add", host)
            stack.callback(_ip, "netns", "delete", host)
        socket = Path(stack.enter_context(tempfile.TemporaryDirectory()), "switch")
        # A relay ends at the end of its input, so it cannot outlive this process.
        quiet = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        switch = ["vde_switch", "--hub", "--tap", INTERFACES[0], "--sock", str(socket)]
        stack.enter_context(started(hosts[0], *switch, **quiet))
        _await_interface(hosts[0], INTERFACES[0])
        wire = ["wirefilter", "-v", f"{socket}:tap://{INTERFACES[1]}", "-d", str(delay_ms)]
        stack.enter_context(started(hosts[1], *wire, **quiet))
        _await_interface(hosts[1], INTERFACES[1])
        for host, interface, address in zip(hosts, INTERFACES, ADDRESSES, strict=True):
            _ip("-n", host, "address", "add", f"{address}/24", "dev", interface)
            _ip("-n", host, "link", "set", interface, "txqueuelen", "10000", "up")
            _ip("-n", host, "link", "set", "lo", "up")
        yield hosts


def _ip(*arguments: str) -> None:
    subprocess.run(["ip", *arguments], check=True)


def _await_interface(host: str, interface: str) -> None:
    deadline = time.monotonic() + 10
    while subprocess.run(["ip", "-n", host, "link", "show", interface], capture_output=True).returncode:
        if time.monotonic() > deadline:
            raise TimeoutError(f"The relay did not make {interface} in {host}.")
        time.sleep(0.05)

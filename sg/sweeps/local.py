"""Long-lived worker processes on this machine, and their share of its cores and GPUs."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import version
from multiprocessing import Pipe
from multiprocessing.connection import Connection

from joblib import cpu_count

from sg.runs import Config
from sg.sweeps.task import Failure, TrialTask


def cores() -> int:
    """Physical cores, within the limits of affinity and of a container."""
    return cpu_count(only_physical_cores=True)


def free_gpus(configs: list[Config]) -> list[str]:
    """The GPUs to share out, as CUDA_VISIBLE_DEVICES names them. A trial may also pin its own."""
    if all(config.device == "cpu" for config in configs) or version("torch").endswith("+cpu"):
        return []
    import torch

    count, visible = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[:count] if visible else [str(index) for index in range(count)]


class ProcessWorker:
    """Starts its process when it first has work, and again after that process has ended."""

    def __init__(self, gpu: str | None) -> None:
        self._gpu = gpu
        self._process: subprocess.Popen[bytes] | None = None

    def submit(self, task: TrialTask) -> None:
        if self._process is None or self._process.poll() is not None:
            self.close()
            self._start(task.threads)
        with suppress(OSError):  # a dead worker is reported by result()
            self._connection.send(task)

    def result(self) -> Failure | None:
        process, connection = self._process, self._connection
        assert process is not None
        failure = _answer(process, connection)
        if failure and failure.is_crash:
            self.close()
        return failure

    def stop(self) -> None:
        if process := self._process:
            process.terminate()

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)  # with its data loaders
            process.wait()

    def _start(self, threads: int) -> None:
        environment = os.environ | dict.fromkeys(
            ["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], str(threads)
        )
        if self._gpu is not None:
            environment["CUDA_VISIBLE_DEVICES"] = self._gpu
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "sg.sweeps.serve", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=environment,
                start_new_session=True,  # Ctrl-C is for the launcher, which passes it on once
            )


def _answer(process: subprocess.Popen[bytes], connection: Connection) -> Failure | None:
    # A dead worker's children may hold its end of the connection open, so watch the process too.
    with suppress(EOFError, OSError):
        while process.poll() is None:
            if connection.poll(0.5):
                return connection.recv()
    status = process.wait()
    how = f"by signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"with status {status}"
    return Failure(f"its worker ended {how}")

"""Turning Ctrl-C and a scheduler's signals into a request to stop between two steps."""

import signal
import threading
from typing import Any, Self

# submitit has Slurm send SIGUSR2 shortly before the time limit. Windows lacks it.
_SIGNALS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGUSR2")]


class Interrupted(KeyboardInterrupt):
    """The run was asked to stop, and did so with a checkpoint."""

    def __init__(self, signal_number: int, message: str) -> None:
        super().__init__(signal_number, message)
        self.signal_number = signal_number

    def __str__(self) -> str:
        return self.args[1]


class StopRequest:
    """True, when called, once a signal has come. A second Ctrl-C does not wait for the checkpoint."""

    def __init__(self) -> None:
        self.signal_number = 0
        self._previous: dict[int, Any] = {}

    def __call__(self) -> bool:
        return self.signal_number != 0

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                self._previous[number] = signal.signal(number, self._receive)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _receive(self, number: int, frame: object) -> None:
        self.signal_number = number
        if number == signal.SIGINT:  # schedulers and wrappers repeat SIGTERM, and follow it with SIGKILL
            signal.signal(number, self._previous[number])

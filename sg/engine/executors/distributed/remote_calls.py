"""Calls of a function on another rank."""

import threading
from collections.abc import Callable
from itertools import count
from typing import Any

from sg.engine.executors.distributed.control_plane import ControlPlane
from sg.engine.executors.distributed.wire import flatten
from sg.errors import StageError, UsageError


class RemoteCalls:
    """Each call gets a thread, so it may make another. Its error goes to the caller, and ends no job."""

    def __init__(self, control: ControlPlane, services: dict[str, Callable[..., Any]]) -> None:
        self._control, self._services, self._numbers = control, services, count()
        control.handlers["call"] = lambda *call: threading.Thread(
            target=self._answer, args=call, name="sg-call", daemon=True
        ).start()

    def call(self, rank: int, service: str, *arguments: Any) -> Any:
        if rank == self._control.rank:
            return self._services[service](*arguments)
        flatten(arguments)  # refused here, and not by the link
        reply = f"reply {next(self._numbers)}"
        self._control.post(rank, "call", reply, service, arguments)
        result, error, is_users = self._control.receive(reply).content
        if error is not None:
            raise (UsageError if is_users else StageError)(f"On rank {rank}: {error}")
        return result

    def _answer(self, caller: int, reply: str, service: str, arguments: Any) -> None:
        try:
            result = self._services[service](*arguments)
            flatten(result)
        except UsageError as error:
            self._control.post(caller, reply, None, str(error), True)
        except Exception as error:
            self._control.post(caller, reply, None, f"{type(error).__name__}: {error}", False)
        else:
            self._control.post(caller, reply, result, None, False)

"""A worker process: it imports torch once, and runs the trials that the launcher sends."""

import os
import signal
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue

from sg.sweeps.task import TrialTask, run_trial


def serve(connection: Connection) -> None:
    tasks: SimpleQueue[TrialTask] = SimpleQueue()

    def listen() -> None:
        with suppress(EOFError, OSError):
            while True:
                tasks.put(connection.recv())
        os.kill(os.getpid(), signal.SIGTERM)  # the launcher is gone: a running trial saves, then this ends

    threading.Thread(target=listen, daemon=True).start()
    with suppress(BrokenPipeError):
        while True:
            connection.send(run_trial(tasks.get()))


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))

"""Processes that stand ready as ranks on the loopback interface, and run what tests send them."""

import gc
import multiprocessing
import os
from contextlib import contextmanager

import torch
import torch.distributed as dist

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["sg.runs.lifecycle", "torch._dynamo", "sklearn.datasets", "pytest"])
PATIENCE = 60


def _serve(pipe, environment):
    os.environ.update(environment)
    torch.set_num_threads(1)
    gc.freeze()
    while True:
        function, arguments = pipe.recv()
        try:
            pipe.send(function(int(os.environ["RANK"]), *arguments))
        except BaseException as error:
            pipe.send(error)


class Ranks:
    def __init__(self, pipes):
        self._pipes = pipes

    def outcomes(self, function, *arguments, of=None):
        """What `function(rank, *arguments)` returns or raises on each rank, or on the ranks `of`."""
        for pipe in self._pipes:
            pipe.send((function, arguments))
        pipes = self._pipes if of is None else [self._pipes[rank] for rank in of]
        assert all(pipe.poll(PATIENCE) for pipe in pipes), "a rank hangs"
        return [pipe.recv() for pipe in pipes]

    def call(self, function, *arguments):
        outcomes = self.outcomes(function, *arguments)
        if errors := [each for each in outcomes if isinstance(each, BaseException)]:
            raise BaseExceptionGroup("ranks failed", errors)
        return outcomes


@contextmanager
def started(size):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    shared = {
        "WORLD_SIZE": str(size),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    pipes, processes = [], []
    try:
        for rank in range(size):
            ours, theirs = _CONTEXT.Pipe()
            process = _CONTEXT.Process(
                target=_serve, args=(theirs, shared | {"RANK": str(rank)}), daemon=True
            )
            process.start()
            pipes.append(ours)
            processes.append(process)
        yield Ranks(pipes)
    finally:
        for process in processes:
            process.kill()
            process.join()

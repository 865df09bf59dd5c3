"""How the processes that torchrun started find each other."""

import os
import time
import uuid
from datetime import timedelta
from functools import cache

import torch
import torch.distributed as dist

from sg.errors import UsageError

SECONDS_TO_JOIN = 300


def rank_and_size() -> tuple[int, int]:
    if not dist.is_available():
        raise UsageError("executor=distributed needs a build of PyTorch that has torch.distributed.")
    if not {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= set(os.environ):
        raise UsageError(
            "executor=distributed must be started by torchrun, as in: "
            "torchrun --standalone --nproc-per-node=2 -m sg.train +experiment=mnist_cdni "
            "executor=distributed device=cpu"
        )
    return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def use_device(device: torch.device) -> None:
    """A new thread starts on GPU 0, and would make a context there in another rank's memory."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


@cache
def launch_store() -> "dist.Store":
    """torchrun's own store, which outlives the restarts of its workers."""
    store, _, _ = next(dist.rendezvous("env://", timeout=timedelta(seconds=SECONDS_TO_JOIN)))
    return dist.PrefixStore("sg", store)


def fresh_store(rank: int, size: int) -> "dist.Store":
    """Wait for all ranks, and return a part of the store that holds no address from before a restart.

    Hosts count their restarts separately, so the count cannot name that part. Rank 0 picks a new name, and
    hands it to each rank under a key that the rank has just made up.
    """
    store, token = launch_store(), uuid.uuid4().hex
    if rank:
        store.set(f"asks/{rank}", token)
        try:
            token = store.get(f"answer/{token}").decode()
            store.set(f"{token}/joined/{rank}", "")
            store.wait([f"{token}/complete"])
        except dist.DistError as error:
            raise ConnectionError(f"Rank {rank} waited in vain for the other ranks: {error}") from error
        return dist.PrefixStore(token, store)
    deadline = time.monotonic() + SECONDS_TO_JOIN
    while missing := [peer for peer in range(1, size) if not store.check([f"{token}/joined/{peer}"])]:
        if time.monotonic() > deadline:
            raise ConnectionError(f"Rank {missing[0]} did not join within {SECONDS_TO_JOIN} s.")
        for peer in missing:
            if store.check([f"asks/{peer}"]):
                store.set(f"answer/{store.get(f'asks/{peer}').decode()}", token)
        time.sleep(0.01)
    store.set(f"{token}/complete", "")
    return dist.PrefixStore(token, store)

"""What a step takes in memory and in floating-point operations."""

import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from sg.benchmark.workload import EngineTrainer, Trainer, Workload
from sg.engine import Engine
from sg.engine.job import Job
from sg.kernels import OneDNNProducts
from sg.operations import OperationCounter
from sg.torch_internals import TorchDispatchMode
from sg.trees import tensors_in


class _Ledger:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.live: dict[int, int] = {}
        self.total = self.peak = 0

    def add(self, storage: torch.UntypedStorage) -> None:
        with self.lock:
            if storage.data_ptr() not in self.live:
                self.live[storage.data_ptr()] = storage.nbytes()
                self.total += storage.nbytes()
                self.peak = max(self.peak, self.total)
                weakref.finalize(storage, self._free, storage.data_ptr())

    def _free(self, address: int) -> None:
        with self.lock:
            self.total -= self.live.pop(address)


class _Counting(TorchDispatchMode):
    def __init__(self, ledger: _Ledger) -> None:
        super().__init__()
        self.ledger = ledger

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        given = {tensor.untyped_storage().data_ptr() for tensor in tensors_in((args, kwargs))}
        for tensor in tensors_in(result):
            if tensor.untyped_storage().data_ptr() not in given:
                self.ledger.add(tensor.untyped_storage())
        return result


def peak_bytes(trainer: Trainer, device: torch.device, steps: int = 3) -> int:
    """The most that a few steps add at once to what was there: activations, gradients and messages."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        trainer(steps)
        return torch.cuda.max_memory_allocated(device) - before
    ledger = _Ledger()
    with _Counting(ledger), _counting_in_threads(trainer, ledger):
        trainer(steps)
    return ledger.peak


def close_and_measure_graphs(engine: Engine) -> int:
    """The bytes that the engine's CUDA graphs held. A replay allocates nothing, so no peak shows them."""
    if engine.device.type != "cuda":
        engine.close()
        return 0
    before = _graph_pool_bytes()
    engine.close()
    return before - _graph_pool_bytes()


def _graph_pool_bytes() -> int:
    torch.cuda.empty_cache()
    return sum(each["total_size"] for each in torch.cuda.memory_snapshot() if any(each["segment_pool_id"]))


@contextmanager
def _counting_in_threads(trainer: Trainer, ledger: _Ledger) -> Iterator[None]:
    """A dispatch mode covers only the thread that entered it."""
    if not isinstance(trainer, EngineTrainer):
        yield
        return
    executor: Any = trainer.engine.executor
    run = executor.run

    def counted(perform: Callable[..., Any], *args: Any) -> Any:
        with _Counting(ledger):
            return perform(*args)

    def run_counted(job: Job) -> None:
        job.perform = partial(counted, job.perform)  # type: ignore[method-assign]
        run(job)

    executor.run = run_counted
    try:
        yield
    finally:
        del executor.run


def step_operations(workload: Workload) -> int:
    """The floating-point operations in a step's matrix products and convolutions."""
    engine = workload.engine(executor="serial", kernels="default")
    with OperationCounter() as counter:
        engine.run([workload.example])
    return counter.total


def product_rate(device: torch.device) -> float:
    """The best float32 matrix-product rate, in operations a second, on all of PyTorch's threads."""
    side = 4096 if device.type == "cuda" else 1024
    matrix, best = torch.ones(side, side, device=device), float("inf")
    onednn = device.type == "cpu" and torch.backends.mkldnn.is_available()
    for attempt in range(12):
        with OneDNNProducts() if onednn and attempt % 2 else torch.no_grad():
            started = time.perf_counter()
            torch.nn.functional.linear(matrix, matrix)[0, 0].item()
            best = min(best, time.perf_counter() - started)
    return 2 * side**3 / best

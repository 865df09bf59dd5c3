"""Every call to torch.cuda that the executor makes. The tests put a simulated device in its place."""

import gc
import inspect
import warnings
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from sg.errors import UsageError

Stream = torch.cuda.Stream
Event = torch.cuda.Event

# PyTorch hands out this many streams for each priority, and then the same ones again.
STREAMS_IN_POOL = 32

# Graphs of one stream share cuBLAS's scratch memory, so two live executors should not share a stream.
_owners: "weakref.WeakValueDictionary[tuple[torch.device, int], object]" = weakref.WeakValueDictionary()


class Cuda:
    use = staticmethod(torch.cuda.set_stream)
    pool = staticmethod(torch.cuda.graph_pool_handle)
    empty_cache = staticmethod(torch.cuda.empty_cache)

    def device(self, name: int | str | torch.device) -> torch.device:
        """The device with its index filled in."""
        try:
            device = torch.device("cuda", name) if isinstance(name, int) else torch.device(name)
        except (RuntimeError, TypeError) as error:
            raise UsageError(f"executor.devices holds {name!r}, which names no device.") from error
        if device.type != "cuda":
            raise UsageError(f"executor=streams needs a CUDA device, not {device}. Use threads or serial.")
        if (device.index or 0) >= torch.cuda.device_count():
            raise UsageError(f"{device} is not available: PyTorch sees {torch.cuda.device_count()} GPUs.")
        return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device

    def is_on_device(self, tensor: Tensor) -> bool:
        return tensor.is_cuda

    def streams(self, device: torch.device, count: int, owner: object) -> list[Stream]:
        """From 1 to `count` different streams, reserved for as long as `owner` lives."""
        return list(islice(_unused_streams(device, owner), count)) or [Stream(device)]

    def current(self, devices: Sequence[torch.device]) -> dict[torch.device, Stream]:
        """The caller's streams. Using each in turn also restores the caller's device, which comes last."""
        own = torch.cuda.current_stream()
        others = {device: torch.cuda.current_stream(device) for device in devices if device != own.device}
        return {**others, own.device: own}

    def event(self, timing: bool = False) -> Event:
        return Event(enable_timing=timing)

    def record_stream(self, tensor: Tensor, stream: Stream) -> None:
        """Keep the allocator from reusing the tensor's memory while `stream` may still read it."""
        if tensor.is_cuda:
            for dense in (tensor._indices(), tensor._values()) if tensor.is_sparse else (tensor,):
                dense.record_stream(stream)

    def graph(self, device: torch.device, rng_calls: int) -> "Graph":
        return Graph(device, rng_calls)


def _unused_streams(device: torch.device, owner: object) -> Iterator[Stream]:
    for priority in (0, -1, -2):
        for _ in range(STREAMS_IN_POOL):
            stream = Stream(device, priority=priority)
            if (device, stream.cuda_stream) not in _owners:
                _owners[device, stream.cuda_stream] = owner
                yield stream


class Graph:
    """A CUDA graph with a generator for each seeded call in it. Seed those before each replay."""

    def __init__(self, device: torch.device, rng_calls: int) -> None:
        self._device = device
        self._default = torch.cuda.default_generators[device.index]
        # Where a graph reserves its generators' states ahead, it has room for only 8 unless told.
        reserves = "num_rng_states" in inspect.signature(torch.cuda.CUDAGraph.__new__).parameters
        options: dict[str, Any] = {"num_rng_states": rng_calls + 1} if reserves else {}
        self._graph = torch.cuda.CUDAGraph(**options)
        self.generators = [torch.Generator(device) for _ in range(rng_calls)]
        self.replay, self.release = self._graph.replay, self._graph.reset

    @contextmanager
    def capturing(self, pool: Any) -> Iterator[None]:
        """Capture the current stream. torch.cuda.graph would also synchronise and empty the cache."""
        with ExitStack() as contexts:
            contexts.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "The CUDA Graph is empty|Synchronization debug mode")
            if gc.isenabled():
                # Collecting some other graph in the middle of a capture would spoil it.
                gc.disable()
                contexts.callback(gc.enable)
            # A capture takes in the default generator. Give it a state that no other graph shares, and
            # that a failed capture may leave unusable.
            spare = torch.Generator(self._device)
            spare.seed()
            contexts.enter_context(self.using_generator(spare))
            if torch.__version__ < "2.14":  # later ones register a generator at its first draw
                for generator in self.generators:
                    self._graph.register_generator_state(generator)
            # "thread_local" lets a data loader's thread go on pinning memory.
            self._graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            contexts.callback(self._end, pool)
            # PyTorch then refuses a host read before CUDA sees it, which leaves the capture able to end.
            # In 2.14 it would refuse a generator's first draw too, which waits for the default stream.
            contexts.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
            torch.cuda.set_sync_debug_mode("default" if self.generators else "error")
            yield

    @contextmanager
    def using_generator(self, generator: torch.Generator) -> Iterator[None]:
        """Make the default generator draw from `generator`."""
        before = self._default.graphsafe_get_state()
        self._default.graphsafe_set_state(generator)
        try:
            yield
        finally:
            self._default.graphsafe_set_state(before)

    def _end(self, pool: Any) -> None:
        try:
            self._graph.capture_end()
        except RuntimeError:
            # The allocator may still believe that a capture is under way, and would hold freed memory back.
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(self._device.index, pool)
            raise

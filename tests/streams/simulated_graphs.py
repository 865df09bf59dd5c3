"""What `streams.cuda.Graph` uses of PyTorch, on the simulated GPU, as each version of it behaves.

| Version | A generator joins a graph | Its first draw |
| 2.11, 2.13 | by `register_generator_state`; the default one, when the capture begins | |
| 2.14 | when it draws; registering is deprecated | waits for the default stream |
| 2.16 | likewise | takes one of `num_rng_states` |
"""

import warnings
from dataclasses import dataclass, field
from types import SimpleNamespace

import torch
from torch.torch_version import TorchVersion

VERSIONS = ["2.11.0", "2.13.0", "2.14.1", "2.16.0"]


@dataclass(eq=False)
class Pool:
    """Its memory stays reserved until no graph uses it and the cache is emptied."""

    graphs: list = field(default_factory=list)
    nbytes: int = 0
    last_replayed: int = -1


class DefaultGenerator:
    def __init__(self):
        self.state = torch.default_generator

    def graphsafe_get_state(self):
        return self.state

    def graphsafe_set_state(self, state):
        self.state = state


class CUDAGraph:
    def __init__(self, gpu, room):
        self.gpu, self.room, self.registers_lazily = gpu, room, gpu.torch.__version__ >= "2.14"
        self.calls, self.reads, self.writes, self.generators = [], {}, {}, []
        self.last_replay, self.spoiled, self.pool, self.stream = 0, False, None, None

    def register_generator_state(self, generator):
        if self.registers_lazily:
            warnings.warn("register_generator_state() is deprecated", DeprecationWarning, stacklevel=2)
        else:
            self.generators.append(generator)

    def capture_begin(self, pool, capture_error_mode):
        self.pool, self.position, self.stream = pool, len(pool.graphs), self.gpu.stream
        pool.graphs.append(self)
        if not self.registers_lazily:
            self.generators.append(self.gpu.torch.default.state)
        self.gpu.capture = self

    def capture_end(self):
        self.gpu.capture = None
        if self.spoiled:
            raise RuntimeError("operation failed due to a previous error during capture")

    def synchronize(self):
        self._check_sync_mode()
        self.spoiled = True
        raise RuntimeError("operation not permitted when stream is capturing")

    def add(self, call, reads, writes, draws):
        generator = self.gpu.torch.default.state if draws else None
        if draws and generator not in self.generators:
            if not self.registers_lazily:
                raise RuntimeError("the generator is not registered with the graph")
            if self.room is None:
                self._check_sync_mode()
            elif len(self.generators) == self.room:
                raise RuntimeError("CUDA graph RNG state limit exceeded")
            self.generators.append(generator)
        self.calls.append((call, generator))
        self.reads |= reads
        self.writes |= writes

    def reset(self):
        if self.gpu.host.get(self.stream, 0) < self.last_replay:
            self.gpu.fail("a graph was destroyed while it may be running")
        if self.pool is not None:
            self.pool.graphs.remove(self)
        self.stream = None

    def replay(self):
        gpu = self.gpu
        if gpu.stream is not self.stream or self.pool.graphs[0].stream is not self.stream:
            gpu.fail("graphs that share scratch memory may overlap")
        if self.position not in (0, self.pool.last_replayed + 1):
            gpu.fail("graphs of one pool replayed out of order")
        if torch.default_generator in self.generators:
            gpu.fail("graphs that may overlap share a generator")
        self.pool.last_replayed = self.position
        gpu.replays += 1
        states = {generator: generator.get_state() for generator in self.generators}

        def work():
            for call, generator in self.calls:
                states[generator] = call(states.get(generator))

        gpu.launch(work, self.reads, self.writes)
        self.last_replay = self.stream.queued

    def _check_sync_mode(self):
        if self.gpu.torch.sync_mode == "error":
            raise RuntimeError("called a synchronizing CUDA operation")


class SimulatedTorch:
    Generator = torch.Generator

    def __init__(self, gpu, version):
        class Unlimited:
            def __new__(cls, keep_graph=False):
                return CUDAGraph(gpu, None)

        class Reserving:
            def __new__(cls, keep_graph=False, num_rng_states=8):
                return CUDAGraph(gpu, num_rng_states)

        self.__version__, self.default, self.sync_mode = TorchVersion(version), DefaultGenerator(), "default"
        self.cuda = SimpleNamespace(
            CUDAGraph=Reserving if self.__version__ >= "2.16" else Unlimited,
            default_generators={None: self.default},
            get_sync_debug_mode=lambda: self.sync_mode,
            set_sync_debug_mode=lambda mode: setattr(self, "sync_mode", mode),
        )
        self._C = SimpleNamespace(_cuda_endAllocateToPool=lambda device, pool: None)

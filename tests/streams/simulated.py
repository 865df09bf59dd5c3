"""A GPU simulated on the CPU.

Operations are queued on streams and run later, in a random order that the waits allow. Vector clocks report
any two unordered accesses to one storage, if either writes. A graph replays its operations on the addresses
and with the scalars that it captured; `simulated_graphs` has those.
"""

import math
import random
import sys
from collections import deque
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from sg.engine.executors import Streams
from sg.engine.executors.streams import cuda
from tests.streams.simulated_graphs import Pool, SimulatedTorch

aten = torch.ops.aten
SCALARS = {int, float, bool, type(None)}
EMPTY = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided)


class Fault(AssertionError):
    pass


def tensors_in(value):
    if isinstance(value, (tuple, list)):
        return [tensor for item in value if type(item) not in SCALARS for tensor in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def with_tensors(function, value):
    if isinstance(value, (tuple, list)):
        return [item if type(item) in SCALARS else with_tensors(function, item) for item in value]
    return function(value) if isinstance(value, torch.Tensor) else value


def merge(clock, other):
    for stream, time in other.items():
        clock[stream] = max(clock.get(stream, 0), time)


class Stream:
    def __init__(self):
        self.queue, self.clock, self.queued, self.done = deque(), {}, 0, 0

    def put(self, work=None, after=None):
        self.queue.append((work, after))
        self.queued += 1
        self.clock[self] = self.queued

    def ready(self):
        after = self.queue[0][1] if self.queue else None
        return bool(self.queue) and (after is None or after[0].done >= after[1])


class Event:
    def __init__(self, gpu):
        self.gpu, self.place, self.time = gpu, None, None

    def record(self, stream):
        stream.put(lambda: setattr(self, "time", self.gpu.time))
        self.place, self.clock = (stream, stream.queued), dict(stream.clock)

    def wait(self, stream):
        if self._is_kept():
            stream.put(after=self.place)
            merge(stream.clock, self.clock)

    def synchronize(self):
        if self._is_kept():
            self.gpu.reach(*self.place)
            merge(self.gpu.host, self.clock)

    def elapsed_time(self, other):
        return other.time - self.time

    def _is_kept(self):
        if self.place is None:
            self.gpu.fail("a wait came before its record")
        site = sys._getframe(2).f_code.co_name
        self.gpu.waits.append(site)
        return not self.gpu.deletes(site, self.gpu.waits.count(site) - 1)


@dataclass
class History:
    storage: object
    write: tuple
    home: Stream | None = None
    reads: dict = field(default_factory=dict)
    recorded: set = field(default_factory=set)


class SimulatedGPU(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # nothing is compiled here, and the wrapper is slow

    def __init__(self, seed=0, deletes=lambda site, index: False, version="2.16.0", memory=math.inf):
        super().__init__()
        self.random, self.deletes = random.Random(seed), deletes
        self.stream = self.caller = Stream()
        self.all, self.host, self.histories = [self.caller], {}, {}
        self.capture, self.waits, self.faults = None, [], []
        self.time = self.replays = self.host_reads = 0
        self.torch = SimulatedTorch(self, version)
        self.memory, self.pools, self.cached = memory, [], 0

    def device(self, name):
        return torch.device("cpu")

    def is_on_device(self, tensor):
        return True

    def streams(self, device, count, owner):
        self.all += [Stream() for _ in range(count)]
        return self.all[-count:]

    def current(self, devices):
        return {devices[0]: self.stream}

    def use(self, stream):
        self.stream = stream

    def event(self, timing=False):
        return Event(self)

    def record_stream(self, tensor, stream):
        self._history(tensor.untyped_storage()).recorded.add(stream)

    def pool(self):
        self.pools.append(Pool())
        return self.pools[-1]

    def empty_cache(self):
        if self.capture:
            self.fail("the cache was emptied during a capture")
        self.pools, self.cached = [pool for pool in self.pools if pool.graphs], 0

    def reserved(self):
        """The bytes of the graphs' pools, and of the largest block that eager work has left cached."""
        return self.cached + sum(pool.nbytes for pool in self.pools)

    def graph(self, device, rng_calls):
        return cuda.Graph(device, rng_calls)

    def fail(self, message):
        self.faults.append(message)
        raise Fault(message)

    @contextmanager
    def job(self):
        """The caller may have just written any tensor, and may read any as soon as the job is over."""
        self.caller.put()
        self.start, self.histories = (self.caller, self.caller.queued), {}
        with self, patch.object(cuda, "torch", self.torch):
            yield
        if self.faults:  # one that a capture's fallback has caught
            raise Fault(self.faults[0])
        if self.stream is not self.caller or any(
            self.host.get(each, 0) < each.queued for each in self.all[1:]
        ):
            self.fail("the job ended before its streams")
        self.reach(self.caller, self.caller.queued)

    def reach(self, stream, position):
        with _disable_current_modes(), torch.no_grad(), torch.autocast("cpu", enabled=False):
            while stream.done < position:
                chosen = self.random.choice([each for each in self.all if each.ready()])
                for _ in range(self.random.choice([1, 10, 1000])):
                    if chosen.ready():
                        work, _ = chosen.queue.popleft()
                        self.time += 1
                        chosen.done += 1
                        if work:
                            work()

    def launch(self, work, reads, writes, eager=False):
        stream = self.stream
        stream.put(work)
        merge(stream.clock, self.host)
        for key, storage in {**reads, **writes}.items():
            history = self._history(storage)
            earlier = [history.write, *(history.reads.items() if key in writes else ())]
            if any(stream.clock.get(other, 0) < time for other, time in earlier):
                self.fail("two streams race")
            if eager and history.home not in (None, stream) and stream not in history.recorded:
                self.fail("the allocator was not told of a use on another stream")
            if key in writes:
                history.write, history.reads = (stream, stream.queued), {}
            else:
                history.reads[stream] = stream.queued

    def _history(self, storage):
        if storage._cdata not in self.histories:
            self.histories[storage._cdata] = History(storage, self.start)
        return self.histories[storage._cdata]

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, kind = kwargs or {}, kind_of(func)
        if kind == "view":
            return func(*args, **kwargs)
        if kind == "empty":
            return self._born(func(*args, **kwargs).zero_())
        given = tensors_in((*args, *kwargs.values()))
        if kind == "host read":
            if self.capture:
                self.capture.synchronize()
            self.host_reads += 1
            self.launch(None, storages(given), {}, eager=True)
            self.reach(self.stream, self.stream.queued)
            return func(*args, **kwargs)
        changed = tensors_in([args[at] for at in changed_by(func)])
        state = torch.get_rng_state() if kind == "random" else None
        # A dry run makes the outputs, whose values are wrong until the queued call has run.
        saved = [each.clone() for each in changed]
        result = func(*args, **kwargs)
        for each, before in zip(changed, saved, strict=True):
            each.data.copy_(before)
        new = [] if func._schema.is_mutable else tensors_in(result)
        self._born(new)
        call = deferred(func, args, kwargs, new)
        reads, writes = storages(given), storages([*changed, *new])
        if graph := self.capture:
            draws = state is not None and not torch.equal(state, torch.get_rng_state())
            graph.add(call, reads, writes, draws)
        else:
            self.launch(lambda: call(state), reads, writes, eager=True)
        return result

    def _born(self, value):
        for storage in storages(tensors_in(value)).values():
            if self.capture:
                self.capture.pool.nbytes += storage.nbytes()
                if self.reserved() > self.memory:
                    raise torch.OutOfMemoryError("out of memory")
            else:
                self.cached = max(self.cached, storage.nbytes())
                self.histories[storage._cdata] = History(storage, (self.stream, 0), self.stream)
        return value


def storages(tensors):
    return {each.untyped_storage()._cdata: each.untyped_storage() for each in tensors}


@cache
def kind_of(func):
    tags = set(func.tags)
    if func.is_view or torch.Tag.inplace_view in tags or func is aten._unsafe_view.default:
        return "view"
    if func.namespace == "profiler":
        return "view"
    if func.overloadpacket in EMPTY:
        return "empty"
    if tags & {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}:
        return "host read"
    return "random" if torch.Tag.nondeterministic_seeded in tags else "kernel"


@cache
def changed_by(func):
    if func is aten.native_batch_norm.default:  # its schema hides that it updates the statistics
        return [3, 4]
    return [
        at for at, each in enumerate(func._schema.arguments) if each.alias_info and each.alias_info.is_write
    ]


def deferred(func, args, kwargs, outputs):
    args, outputs = with_tensors(lambda each: each.data, (args, outputs))

    def call(state):
        if state is not None:
            before = torch.get_rng_state()
            torch.set_rng_state(state)
        for output, made in zip(outputs, tensors_in(func(*args, **kwargs)), strict=False):
            output.copy_(made)
        if state is not None:
            state = torch.get_rng_state()
            torch.set_rng_state(before)
        return state

    return call


class SimulatedStreams(Streams):
    def __init__(self, gpu=None, **options):
        super().__init__(**options)
        self.cuda = gpu or SimulatedGPU()

    def run(self, job):
        with self.cuda.job():
            super().run(job)

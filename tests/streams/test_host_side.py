"""What the host hands to a GPU and reads back from it."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge

from sg.methods import Backprop, Delayed, Frozen, Worker
from sg.methods.delayed import DelayedWorker
from sg.python_state.reach import Unwatched
from sg.stages.schedule import Op
from sg.stages.stage import Stage
from tests.streams.cases import assert_same_state, assert_serial_result, batches, build, plain
from tests.streams.simulated import SimulatedStreams


@pytest.mark.parametrize("pinned", [False, True])
def test_a_batch_has_been_read_when_the_loader_gets_its_buffer_back(pinned):
    class HostBuffer(torch.Tensor):
        """CUDA stages pageable memory at once, and reads pinned memory when the stream gets there."""

        def is_pinned(self):
            return pinned

        def to(self, device, non_blocking, copy):
            return self if pinned and non_blocking else self.clone()

    buffer = torch.zeros(2).as_subclass(HostBuffer)
    on_gpu = Stage.moved(
        SimpleNamespace(part=SimpleNamespace(device=torch.device("cuda"))), buffer, copy=True
    )
    buffer.fill_(1)
    assert on_gpu.tolist() == [0, 0]


def test_metrics_of_several_dtypes_and_shapes_keep_their_values():
    class Reporting(Worker):
        def train(self, number, **message):
            metrics = {
                "narrow": torch.ones((), dtype=torch.bfloat16),
                "wide": torch.full((1,), 1 + 2**-20),
                "count": torch.full((), 1001),
            }
            return {**super().train(number, **message), "metrics": metrics}

    class Method(Frozen):
        def workers(self, stages, example):
            return [Reporting(stage) for stage in stages]

    data = batches(1)
    metrics = build(SimulatedStreams(), plain, data, method=Method()).run(data)
    assert metrics == {"narrow": [1], "wide": [1 + 2**-20], "count": [1001]}


def test_a_stage_that_views_its_weights_through_their_storage_is_captured():
    class StorageOf(Unwatched):
        """Outside the guard's sight, as PyTorch's own code is."""

        def __call__(self, tensor):
            return tensor.untyped_storage()

    storage_of = StorageOf()

    class FlatWeights(nn.Linear):
        """As cuDNN's RNNs do."""

        def forward(self, x):
            flat = x.new_empty(0).set_(storage_of(self.bias))
            return super().forward(x) + flat

    def network():
        return plain(extra=lambda: FlatWeights(6, 6))

    assert assert_serial_result(SimulatedStreams(), network, batches(6), method=Backprop())["eager"] == {}


@pytest.mark.parametrize("steps_before", [0, 2])
def test_a_kept_output_does_not_tie_the_weights_to_the_callers_stream(steps_before):
    data = batches(7)
    reference, engine = (build(each, plain, data) for each in ("serial", SimulatedStreams()))
    engine.run(data[:steps_before])
    callers_nodes = [get_gradient_edge(weight).node for weight in engine.model.parameters()]
    engine.run(data[steps_before:])
    for weight, node in zip(engine.model.parameters(), callers_nodes, strict=True):
        assert get_gradient_edge(weight).node is not node
    reference.run(data)
    assert_same_state(engine, reference)


def test_a_forward_pass_from_an_earlier_job_keeps_its_gradients():
    class Late(DelayedWorker):
        def update_late(self, number, **message):
            self.apply(number, update=self.differentiate(number, **message)["update"])
            return {}

    class LateBackward(Delayed):
        def workers(self, stages, example):
            return [Late(stage) for stage in stages]

        def plan(self, turn):
            return (*super().plan(turn)[:2], Op(0, "update_late", ("tape", "gradient"), lag=1))

    executor, network = SimulatedStreams(graphs=False), partial(plain, 2)
    assert_serial_result(executor, network, batches(6), jobs=[3, 3], method=LateBackward())

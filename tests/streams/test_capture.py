"""Capture under each version of PyTorch, of each kind of network, and the memory that it takes."""

from functools import partial

import pytest
import torch
from torch import nn

from sg.methods import Backprop, Frozen, Worker
from sg.python_state.reach import Unwatched
from tests.streams import cases
from tests.streams.cases import assert_serial_result, batches, build, noisy, plain
from tests.streams.simulated import SimulatedGPU, SimulatedStreams
from tests.streams.simulated_graphs import VERSIONS


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("version", VERSIONS)
def test_dropout_is_captured(version):
    gpu = SimulatedGPU(version=version)
    assert assert_serial_result(SimulatedStreams(gpu), partial(noisy, 2), batches(7))["eager"] == {}
    assert (gpu.torch.default.state, gpu.torch.sync_mode) == (torch.default_generator, "default")


def test_an_operation_with_many_seeded_calls_is_captured():
    class Repeating(Worker):
        def train(self, number, **message):
            for _ in range(9):
                self.stage.part.call(number, self.stage.part.module, torch.ones(2, 6))
            return super().train(number, **message)

    class Method(Frozen):
        def workers(self, stages, example):
            return [Repeating(stage) for stage in stages]

    def network():
        return [nn.Linear(6, 6), nn.Sequential(nn.Dropout(), nn.Linear(6, 3))]

    assert assert_serial_result(SimulatedStreams(), network, batches(5), method=Method())["eager"] == {}


@pytest.mark.parametrize(
    ("draws", "cause"), [(False, "called a synchronizing CUDA operation"), (True, "a previous error")]
)
def test_a_host_read_that_only_the_capture_meets_leaves_the_other_stages_their_graphs(draws, cause):
    gpu = SimulatedGPU(version="2.14.1")

    class Probe(Unwatched):
        def captures(self):
            return gpu.capture

    probe = Probe()

    class ReadsUnseen(nn.Module):
        def forward(self, x):
            if probe.captures():
                x.sum().item()
            return nn.functional.dropout(x, training=draws)

    network = partial(plain, extra=ReadsUnseen)
    eager = assert_serial_result(SimulatedStreams(gpu), network, batches(10), method=Backprop())["eager"]
    assert list(eager) == ["stage 1 (up to 1)"] and cause in eager["stage 1 (up to 1)"]
    assert gpu.replays


@pytest.mark.parametrize("name", cases.ARCHITECTURES)
def test_convolutions_attention_and_lstms_replay_and_resume(name, monkeypatch):
    # The CPU's fused LSTM depends on the grad mode, which the simulation's queued calls do not keep.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    cases.assert_architecture_replays_and_resumes(SimulatedStreams, name, count=6, size=4, width=4)


def test_closing_gives_the_graphs_memory_back():
    data, gpu = batches(6), SimulatedGPU()
    with build(SimulatedStreams(gpu), plain, data, method=Frozen()) as engine:
        engine.run(data)
        assert gpu.reserved()
    assert not gpu.reserved()


def test_a_capture_has_the_memory_that_eager_steps_left_cached():
    data, gpu = batches(6), SimulatedGPU(memory=10**6)
    engine = build(SimulatedStreams(gpu), plain, data, method=Frozen())
    gpu.cached = gpu.memory
    engine.run(data)
    assert engine.executor.describe()["eager"] == {}


def test_a_stage_that_runs_out_of_memory_leaves_it_to_the_others():
    class Hungry(nn.Module):
        def forward(self, x):
            return x + x.new_zeros(10**6)[0]

    executor = SimulatedStreams(SimulatedGPU(memory=10**6))
    described = assert_serial_result(executor, partial(plain, extra=Hungry), batches(10), method=Frozen())
    assert described["eager"] == {"stage 1 (up to 1)": "the capture failed: out of memory"}
    assert len(described["graphs"]) == 2

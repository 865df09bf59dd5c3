"""A stage that a graph would get wrong runs eagerly, among graphs, and the executor says why."""

import itertools
import random
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from sg.engine.executors.streams.cuda import Graph
from sg.errors import StageError
from sg.methods import Backprop, Frozen, RecurrentDNI, TwoNetworks, Worker
from sg.models import TwoRates
from sg.models.rnn import RNN
from tests.streams.cases import (
    Counts,
    ReadsOnHost,
    assert_same_state,
    assert_serial_result,
    batches,
    build,
    noisy,
    plain,
    train,
)
from tests.streams.simulated import SimulatedStreams


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class ReplacesBuffer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(6))

    def forward(self, x):
        self.mean = 0.5 * self.mean + x.detach().mean(0)
        return x - self.mean


def hooked():
    module, seen = nn.Identity(), []
    module.register_forward_hook(lambda *_: seen.append(None))
    return module


def hidden_counter():
    counter = itertools.count(1)
    return Calls(lambda x: x / next(counter))


@pytest.mark.parametrize(
    ("extra", "reason"),
    [
        (ReadsOnHost, "reads a tensor on the host"),
        (partial(Calls, lambda x: x + x[x > 0].detach().sum()), "depends on the data"),
        (partial(Calls, lambda x: x * torch.tensor(2.0)), "copies between the host and the device"),
        (partial(Calls, lambda x: x * (random.random() < 2)), "random numbers in Python"),
        (partial(nn.BatchNorm1d, 6, momentum=None), "reads a tensor on the host"),
        (Counts, "'calls'"),
        (ReplacesBuffer, "'mean'"),
        (hidden_counter, "itertools.count, which cannot be watched"),
        (hooked, "'seen'"),
        (lambda: Calls(partial(checkpoint, nn.Dropout(), use_reentrant=False)), "backward pass recomputes"),
    ],
)
def test_a_reason_to_run_eagerly_is_found_and_named(extra, reason):
    executor = SimulatedStreams()
    described = assert_serial_result(executor, partial(plain, extra=extra), batches(6), method=Backprop())
    assert list(described["eager"]) == ["stage 1 (up to 1)"]
    assert reason in described["eager"]["stage 1 (up to 1)"]
    assert executor.cuda.replays


def test_an_eager_stage_exchanges_lagged_messages_with_graphs():
    described = assert_serial_result(
        SimulatedStreams(), partial(plain, extra=Counts), batches(10), jobs=[6, 4]
    )
    assert len(described["graphs"]) == 2


def test_an_operation_that_looks_at_the_batch_number_runs_eagerly():
    class Resting(Worker):
        def train(self, number, **message):
            return (self.forward_no_grad if number % 6 == 5 else super().train)(number, **message)

    class Method(Frozen):
        def workers(self, stages, example):
            return [Resting(stage) for stage in stages]

    described = assert_serial_result(SimulatedStreams(), plain, batches(7), method=Method())
    assert described["eager"] == {"stage 2 (last)": "its 'train' depends on the batch's number"}


def test_the_recurrent_method_runs_eagerly():
    data = [(inputs.view(8, 3, 2), labels) for inputs, labels in batches(5)]
    network, method = partial(RNN, (3, 2), 3, cell="gru", width=4), RecurrentDNI(window=2)
    described = assert_serial_result(SimulatedStreams(), network, data, after=[], method=method)
    assert list(described["eager"]) == ["stage 0 (last)"]


@pytest.mark.parametrize("arm", ["locked", "no_feedback", "dni"])
def test_two_networks_give_the_serial_result(arm, monkeypatch):
    # The CPU's fused LSTM depends on the grad mode, which the simulation's queued calls do not keep.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    data = [(torch.randn(3, 4, 6), torch.randint(5, (3, 3))) for _ in range(7)]
    network = partial(TwoRates, (4, 6), 5, width=4, message=2)
    assert_serial_result(SimulatedStreams(), network, data, after=["fast"], method=TwoNetworks(arm))


def test_an_optimiser_that_takes_its_rate_from_the_host_runs_eagerly():
    optimizer = partial(torch.optim.SGD, lr=0.1, foreach=False)
    described = assert_serial_result(SimulatedStreams(), plain, batches(6), optimizer=optimizer)
    assert list(described["eager"].values()) == ["its optimiser (SGD) is not capturable"] * 3


def test_a_long_delay_runs_eagerly():
    described = assert_serial_result(SimulatedStreams(), plain, batches(3), delay=17)
    assert set(described["eager"].values()) == {"graphs take a delay of at most 16"}


@pytest.mark.parametrize("error", [RuntimeError, DeprecationWarning])
def test_a_failed_capture_loses_nothing(error, monkeypatch):
    capturing, attempts = Graph.capturing, itertools.count()

    @contextmanager
    def failing(graph, pool):
        with capturing(graph, pool):
            yield
        if next(attempts) == 4:  # stage 1 of the second slot, with the first in flight
            raise error("refused")

    monkeypatch.setattr(Graph, "capturing", failing)
    described = assert_serial_result(SimulatedStreams(), noisy, batches(12), method=Frozen())
    assert described["eager"] == {"stage 1 (up to 1)": "the capture failed: refused"}


def test_each_fallback_is_logged_once(caplog):
    data = batches(7)
    train(build(SimulatedStreams(), partial(plain, extra=hooked), data), data, jobs=[4, 3])
    build(SimulatedStreams(), plain, data, delay=17).run(data[:4])
    assert caplog.messages == [
        "stage 1 (up to 1) runs without CUDA graphs: it changes Python-side state: 'seen'.",
        "The stages run without CUDA graphs: graphs take a delay of at most 16.",
    ]


def test_a_change_between_jobs_is_captured_anew():
    data = batches(14)
    engines = [build(each, partial(noisy, 2), data) for each in ("serial", SimulatedStreams())]
    for engine in engines:
        train(engine, data[:7])
        before = engines[1].executor.cuda.replays
        engine.model[0][3].p = 0.6
        engine.model[0][1].eval()
        train(engine, data[7:])
    assert_same_state(*engines)
    assert engines[1].executor.cuda.replays > before > 0


class Narrows(nn.Module):
    """Passes fewer features on once the data says so."""

    def forward(self, x):
        return x[:, : 3 if x.abs().max().item() > 100 else 6].contiguous()


def narrowing():
    return [
        nn.Sequential(Narrows(), nn.PReLU()),
        nn.Sequential(nn.AdaptiveAvgPool1d(6), nn.Linear(6, 6)),
        nn.Linear(6, 3),
    ]


@pytest.mark.parametrize("method", [Backprop(), Frozen()], ids=["backprop", "frozen"])
def test_a_message_of_a_new_shape_sends_its_reader_back_to_eager(method):
    data = batches(9)
    data[6][0][0, 0] = 1000
    described = assert_serial_result(SimulatedStreams(), narrowing, data, method=method)
    assert "change form" in described["eager"]["stage 1 (up to 1)"]


def test_a_gradient_that_vanishes_after_a_replayed_forward_pass_is_an_error():
    def network():
        gate = Calls(lambda x: x.detach() if x.abs().max().item() > 100 else x)
        return [nn.Linear(6, 6), nn.Sequential(gate, nn.Linear(6, 3))]

    data = batches(6)
    data[5][0][0] = 1e5
    with pytest.raises(StageError, match=r"stage 0 .* step 6.*executor.graphs=false"):
        build(SimulatedStreams(), network, data, method=Backprop()).run(data)

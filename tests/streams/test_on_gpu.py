"""What only a real GPU can show: capture, the allocator, cuBLAS's scratch memory and the generators."""

import copy
import os
import random
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

from sg.benchmark.resources import close_and_measure_graphs
from sg.engine.executors import Streams
from sg.engine.job import Job
from sg.methods import DNI, Backprop
from tests.streams import cases
from tests.streams.cases import METHOD_FILES, Counts, ReadsOnHost, assert_same_state, method_from, train

pytestmark = pytest.mark.gpu

WIDTH = 256
network = partial(cases.noisy, 5, WIDTH)
batches = partial(cases.batches, size=128, width=WIDTH)
build = partial(cases.build, device="cuda")
assert_serial_result = partial(cases.assert_serial_result, device="cuda")


@pytest.fixture
def stalls(monkeypatch):
    """Holds up one task in three, on its own stream, for up to about 2 ms."""
    prepare, chance = Job.prepare, random.Random(0)

    def stalled(job, task):
        if chance.random() < 1 / 3:
            torch.cuda._sleep(chance.randrange(3_000_000))
        prepare(job, task)

    monkeypatch.setattr(Job, "prepare", stalled)


@pytest.mark.parametrize("graphs", [False, True], ids=["eager", "graphs"])
@pytest.mark.parametrize("path", METHOD_FILES, ids=lambda path: path.stem)
def test_every_method_gives_the_serial_result_on_stalled_streams(stalls, path, graphs):
    method = method_from(path)
    described = assert_serial_result(Streams(graphs), network, batches(30), jobs=[17, 13], method=method)
    assert described["streams"] == 5
    if graphs and not hasattr(method, "p"):  # those draw a new plan for each batch
        assert described["eager"] == {}


@pytest.mark.parametrize(
    "options",
    [
        {"delay": 0},
        {"delay": 4},
        {"precision": "bf16"},
        {"lr_schedule": lambda step: 1.0 if step < 20 else 0.1},
        {"optimizer": partial(torch.optim.SGD, lr=0.01, momentum=0.9)},
        {"optimizer": partial(torch.optim.AdamW, lr=1e-3)},
        {"optimizer": partial(torch.optim.RMSprop, lr=1e-4)},
        {"method": DNI(warmup_steps=8, handover_steps=4)},
        {"method": DNI(predictor="critic")},
    ],
    ids=["delay 0", "delay 4", "bf16", "steps", "sgd", "adamw", "rmsprop", "warm-up", "critic"],
)
def test_graphs_give_the_serial_result(stalls, options):
    assert assert_serial_result(Streams(), network, batches(40), **options)["eager"] == {}


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("name", cases.ARCHITECTURES)
def test_convolutions_attention_and_lstms_replay_and_resume(stalls, name, precision):
    # Only attention needs asking: its backward pass is otherwise free to add in any order.
    torch.use_deterministic_algorithms(name == "gpt")
    try:
        cases.assert_architecture_replays_and_resumes(
            Streams, name, count=24, size=32, width=64, device="cuda", precision=precision
        )
    finally:
        torch.use_deterministic_algorithms(False)


def test_an_lstm_does_not_run_in_float16():
    network, data, _ = cases.architecture("lstm", count=1, size=4, width=8)
    engine, seen = build("serial", network, data, precision="bf16"), []
    engine.model[0].register_forward_hook(lambda module, args, output: seen.append(output.dtype))
    engine.run(data)
    assert seen == [torch.float32]


def test_fp32_convolutions_are_not_tf32():
    torch.manual_seed(0)
    layers, x = [nn.Conv2d(64, 64, 3), nn.Conv2d(64, 3, 3)], torch.randn(32, 64, 16, 16)
    with torch.no_grad():
        expected = nn.Sequential(*layers)(x)
    engine = build("serial", lambda: layers, [(x, expected)], method=Backprop())
    torch.testing.assert_close(engine.predict(x).cpu(), expected, rtol=0, atol=2e-5)


def test_a_loader_may_refill_a_pinned_buffer():
    data = batches(12)

    def refilled(buffers):
        for batch in data:
            torch.cuda._sleep(3_000_000)
            yield tuple(buffer.copy_(each) for buffer, each in zip(buffers, batch, strict=True))

    reference, engine = (build(each, network, data) for each in ("serial", Streams()))
    assert engine.run(refilled([each.pin_memory() for each in data[0]])) == reference.run(data)


def test_a_kept_output_does_not_stop_the_capture():
    data = batches(12)
    engine = build(Streams(), network, data)
    kept = engine.model(data[0][0].cuda())
    engine.run(data)
    assert kept.grad_fn is not None and engine.executor.describe()["eager"] == {}


def test_closing_gives_the_graphs_memory_back():
    data = batches(12)
    engine = build(Streams(), network, data)
    engine.run(data)
    assert close_and_measure_graphs(engine) > 0


def test_dropout_under_concurrent_replay():
    described = assert_serial_result(
        Streams(), partial(cases.noisy, 9, WIDTH), batches(200), lr_schedule=None
    )
    assert len(described["graphs"]) == 9


def test_one_stream():
    described = assert_serial_result(Streams(concurrent=False), network, batches(20))
    assert (described["streams"], described["eager"]) == (1, {})


def test_short_batches(stalls):
    assert assert_serial_result(Streams(), network, batches(30, short=(11, 23, 29)))["eager"] == {}


def test_a_rate_of_zero_stops_the_replayed_updates():
    data = batches(20)
    engine = build(Streams(), network, data, lr_schedule=lambda step: float(step < 12))
    train(engine, data[:12])
    before = [each.detach().clone() for each in engine.model.parameters()]
    train(engine, data[12:])
    assert engine.executor.describe()["eager"] == {}
    torch.testing.assert_close(list(engine.model.parameters()), before, rtol=0, atol=0)


class ReadsUnseen(nn.Module):
    """Synchronises outside any operator, so that only the capture itself finds out."""

    def forward(self, x):
        torch.cuda.current_stream().synchronize()
        return x


@pytest.mark.parametrize("extra", [ReadsOnHost, Counts, ReadsUnseen])
def test_a_stage_that_cannot_be_captured(stalls, extra):
    described = assert_serial_result(Streams(), partial(cases.plain, 4, WIDTH, extra), batches(30))
    assert list(described["eager"]) == ["stage 1 (up to 1)"]


def test_resume_and_evaluation_between_jobs(stalls):
    data = batches(40)
    reference, engine = (build(each, network, data, delay=2) for each in ("serial", Streams()))
    for each in (reference, engine):
        train(each, data[:20])
    state = copy.deepcopy(engine.state_dict())
    assert torch.equal(engine.predict(data[0][0]), reference.predict(data[0][0]))
    assert engine.diagnose(*data[0]) == reference.diagnose(*data[0])
    for each in (reference, engine):
        train(each, data[20:])
    assert_same_state(engine, reference)
    engine.load_state_dict(state)
    train(engine, data[20:])
    assert_same_state(engine, reference)


def test_closing_one_engine_leaves_the_graphs_of_another_intact():
    data = batches(30)
    reference, engine, other = (build(each, network, data) for each in ("serial", Streams(), Streams()))
    for each in (engine, other):
        train(each, data[:15])
    other.close()
    torch.cuda.empty_cache()
    train(engine, data[15:])
    train(reference, data)
    assert_same_state(engine, reference)


def test_memory_stays_flat():
    data = batches(50)
    engine = build(Streams(), network, data, lr_schedule=None)
    train(engine, data * 2)
    before = torch.cuda.memory_allocated()
    train(engine, data * 20)
    assert torch.cuda.memory_allocated() <= before + 2**20


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
@pytest.mark.parametrize("graphs", [False, True], ids=["eager", "graphs"])
@pytest.mark.parametrize("method", [DNI(), Backprop()], ids=["dni", "backprop"])
def test_two_gpus(stalls, method, graphs):
    data = batches(30)
    reference, engine = (
        build(each, network, data, method=method) for each in ("serial", Streams(graphs, [0, 1]))
    )
    for part in (data[:17], data[17:]):
        assert train(engine, part) == train(reference, part)
        assert torch.equal(engine.predict(data[0][0]), reference.predict(data[0][0]))
    assert_same_state(engine, reference)
    assert {each.device.index for each in engine.model.parameters()} == {0, 1}
    assert len(engine.executor.describe()["graphs"]) == 5 * graphs


SANITIZED = """
from sg.engine.executors import Streams
from tests.streams.cases import batches, build, noisy, train
data = batches(8)
print(len(train(build(Streams(graphs=False), noisy, data, device="cuda"), data, [5, 3])["loss"]))
"""
WITHOUT_WAITS = "import torch\ntorch.cuda.Event.wait = lambda *_: None\n"


def test_the_stream_sanitizer_finds_a_race_only_without_the_waits():
    """It cannot see into a graph, so it watches the eager streams."""

    def run(program):
        environment = {**os.environ, "TORCH_CUDA_SANITIZER": "1"}
        options = {"cwd": Path(__file__).parents[2], "capture_output": True, "text": True, "timeout": 60}
        return subprocess.run([sys.executable, "-c", program], env=environment, **options)

    intact = run(SANITIZED)
    assert intact.stdout.split() == ["8"], intact.stderr
    assert "data race" in run(WITHOUT_WAITS + SANITIZED).stderr

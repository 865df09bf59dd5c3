"""The streams executor gives the serial result on a simulated GPU, and needs every wait that it makes."""

import copy
from functools import partial

import pytest
import torch

from sg.engine.executors import Streams
from sg.engine.executors.choice import choose_executor
from sg.errors import NonFiniteError, StageError, UsageError
from sg.methods import DNI, Backprop, Delayed, Frozen, Local, Unlocked
from tests.streams.cases import (
    METHOD_FILES,
    assert_same_state,
    assert_serial_result,
    batches,
    build,
    method_from,
    noisy,
    plain,
    train,
)
from tests.streams.simulated import Fault, SimulatedGPU, SimulatedStreams


@pytest.mark.parametrize("path", METHOD_FILES, ids=lambda path: path.stem)
def test_every_method_gives_the_serial_result(path):
    method, executor = method_from(path), SimulatedStreams(SimulatedGPU(seed=path.stem))
    described = assert_serial_result(executor, noisy, batches(10), jobs=[8, 2], method=method)
    if not hasattr(method, "p"):  # those draw a new plan for each batch
        assert described["eager"] == {}
        assert executor.cuda.replays >= 3 * 3


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({"graphs": False}, {"delay": 0}),
        ({"graphs": False}, {"delay": 2}),
        ({}, {"delay": 0}),
        ({}, {"delay": 3}),
        ({"concurrent": False}, {}),
        ({}, {"precision": "bf16"}),
        ({}, {"optimizer": partial(torch.optim.SGD, lr=0.1, momentum=0.9)}),
        ({}, {"method": DNI(warmup_steps=4, handover_steps=2)}),
        ({}, {"method": Delayed(recompute=True)}),
    ],
    ids=str,
)
def test_settings_give_the_serial_result(settings, options):
    executor = SimulatedStreams(**settings)
    described = assert_serial_result(executor, partial(noisy, 2), batches(12), **options)
    assert len(described["graphs"]) == (2 if executor.graphs else 0)
    assert described["streams"] == (2 if executor.concurrent else 1)


def test_a_short_batch_runs_eagerly_between_replays():
    executor = SimulatedStreams()
    assert_serial_result(executor, partial(noisy, 2), batches(12, short=(6, 11)), jobs=[7, 1, 4])
    # Batches 4, 5 and 7 to 10 have four operations each.
    assert executor.cuda.replays == 6 * 4


def test_a_long_job_keeps_every_metric_and_a_fixed_number_of_graphs(monkeypatch):
    monkeypatch.setattr("sg.engine.executors.streams.capture._LOG_ROWS", 4)
    executor, made = SimulatedStreams(), []
    make = executor.cuda.graph
    executor.cuda.graph = lambda *args: made.append(make(*args)) or made[-1]
    assert_serial_result(executor, partial(plain, 2), batches(19), jobs=[14, 5])
    # A slot of four graphs for each tick of the host's lead, and one for the delay.
    assert len(made) == 4 * (2 + 1)


def test_no_step_reads_on_the_host():
    data = batches(9)
    engine = build(SimulatedStreams(), partial(noisy, 2), data)
    engine.run(data[:1])
    engine.executor.cuda.host_reads = 0
    engine.run(data[1:])
    assert engine.executor.cuda.host_reads == 0


def test_a_state_moves_between_executors_with_lessons_in_flight():
    data = batches(14)
    reference, first = (
        build(each, partial(plain, 2), data, delay=2) for each in ("serial", SimulatedStreams())
    )
    train(first, data[:7])
    state = copy.deepcopy(first.state_dict())
    assert state["stages"][0]["mailbox"]
    first.predict(data[0][0])
    first.diagnose(*data[0])
    train(first, data[7:])
    train(reference, data)
    assert_same_state(first, reference)
    for engine in (first, build("serial", partial(plain, 2), data, delay=2)):
        engine.load_state_dict(state)
        train(engine, data[7:])
        assert_same_state(engine, reference)


@pytest.mark.parametrize("graphs", [True, False])
def test_the_data_may_reuse_its_buffer(graphs):
    data = batches(8)

    def reused(buffers):
        for batch in data:
            yield tuple(buffer.copy_(each) for buffer, each in zip(buffers, batch, strict=True))

    reference, engine = (
        build(each, partial(plain, 2), data) for each in ("serial", SimulatedStreams(graphs=graphs))
    )
    assert engine.run(reused(copy.deepcopy(data[0]))) == reference.run(data)


def test_a_recorded_order_replays():
    order = ["111"] * 6 + ["101", "011", "110", "111"]
    described = assert_serial_result(
        SimulatedStreams(), plain, batches(10), method=Local(), free_running=order
    )
    assert len(described["graphs"]) == 1
    assert all("memory" in reason for reason in described["eager"].values())


def test_a_stage_does_not_wait_for_the_next_on_the_same_batch():
    """Stage 0 can finish batch t + 1 while stage 1 has not begun batch t."""
    data = batches(8)
    engine = build(SimulatedStreams(), plain, data, trace=True)
    engine.run(data)
    spans = {(span.task.op.stage, span.task.op.name, span.task.batch): span for span in engine.timeline.spans}
    assert len(spans) == 8 * 5 + 7 * 2
    for batch in range(1, 7):  # the first batch runs alone
        assert spans[0, "train", batch].end <= spans[1, "train", batch].start
        assert spans[0, "train", batch + 1].end <= spans[0, "predictor_backward", batch].start


def faults_without(deletes, jobs=(5,), **options):
    gpu, data = SimulatedGPU(deletes=deletes), batches(sum(jobs))
    try:
        train(build(SimulatedStreams(gpu), partial(plain, 2), data, **options), data, jobs)
    except (Fault, StageError):
        assert gpu.faults
    return gpu


def test_deleting_any_wait_for_a_message_is_caught():
    intact = faults_without(lambda site, index: False)
    assert not intact.faults and intact.replays
    assert set(intact.waits) == {"open", "_receive", "wait_for_oldest"}
    for victim in range(intact.waits.count("_receive")):
        assert faults_without(lambda *wait, victim=victim: wait == ("_receive", victim)).faults, victim


def test_deleting_the_wait_for_the_caller_is_caught():
    options = {"jobs": [1] * 8, "method": Unlocked(p=0.5)}
    assert not faults_without(lambda site, index: False, **options).faults
    assert faults_without(lambda site, index: site == "open", **options).faults == ["two streams race"]


def test_deleting_the_hosts_waits_is_caught():
    options = {"jobs": [9], "method": Frozen()}
    last = faults_without(lambda site, index: False, **options).waits.count("wait_for_oldest") - 4
    early = faults_without(lambda site, index: site == "wait_for_oldest" and index < last, **options)
    assert early.faults == ["two streams race"]
    late = faults_without(lambda site, index: site == "wait_for_oldest" and index >= last, **options)
    assert late.faults == ["the job ended before its streams"]


def test_not_telling_the_allocator_is_caught():
    executor, data = SimulatedStreams(), batches(1)
    executor.cuda.record_stream = lambda tensor, stream: None
    with pytest.raises(StageError, match="allocator"):
        build(executor, plain, data).run(data)


def test_a_non_finite_loss_in_a_graph_names_its_step():
    data = batches(8)
    data[5][0][0, 0] = float("nan")
    with pytest.raises(NonFiniteError, match=r"stage 2 .* loss became nan at step 6"):
        build(SimulatedStreams(), plain, data, method=Backprop()).run(data)


def test_what_streams_cannot_do_is_refused():
    data = batches(2)
    with pytest.raises(UsageError, match="needs a CUDA device"):
        build("streams", plain, data)
    with pytest.raises(UsageError, match="executor=threads"):
        build(SimulatedStreams(), plain, data, free_running=True)
    with pytest.raises(UsageError, match="4 GPUs for 3 stages"):
        build(SimulatedStreams(devices=[0, 1, 2, 3]), plain, data)
    with pytest.raises(UsageError, match="names no device"):
        build(Streams(devices=["gpu0"]), plain, data)
    for devices in ([], 2, "0,1"):
        with pytest.raises(UsageError, match="list of GPUs"):
            Streams(devices=devices)


@pytest.mark.parametrize("free", [False, True])
def test_auto_picks_streams_on_cuda(free):
    assert isinstance(choose_executor("auto", torch.device("cuda"), (), [1.0], free, bool), Streams)

"""Each `on_ranks` function runs on every rank, and compares with the serial executor there."""

import io
import os
import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

import sg
from sg import methods
from sg.engine.executors import Distributed
from sg.engine.executors.distributed.nccl_transport import NcclTransport
from tests.networks import EVERY_METHOD, assert_same_weights, batches, engine_for, network

DATA = [(x[: 8 - index % 3], y[: 8 - index % 3]) for index, (x, y) in enumerate(batches(11))]
METHODS = EVERY_METHOD | {"critic": lambda: methods.Sobolev(gradient_weight=0.0)}


class Doing(nn.Module):
    """The identity, which calls `action(calls so far)` once it has one, and scales by any float returned."""

    action, calls = None, 0

    def forward(self, x):
        if self.action is None:
            return x
        self.calls += 1
        result = self.action(self.calls)
        return x * result if isinstance(result, float) else x


def acting_engine(stage, action, method=None, timeout=60, **options):
    model = network()
    for index in (0, 3):
        model[index] = nn.Sequential(model[index], Doing())
    engine = engine_for(model, DATA, method, executor=Distributed(timeout), **options)
    engine.model[stage][1].action = action
    return engine


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


class InFixedOrder(Distributed):
    """The path that GPUs take, with gloo's blocking sends and receives in place of NCCL's."""

    def _transport_for(self, control, device):
        store = dist.PrefixStore("transport", control.store)
        return NcclTransport(
            control, dist.ProcessGroupGloo(store, control.rank, control.size, timedelta(seconds=30)), device
        )


def serial_then_ranks_then_serial(rank, name, delay, kind):
    options = {"delay": delay, "lr_schedule": lambda step: 0.9**step}
    whole, relay = (engine_for(network(dropout=0.3), DATA, METHODS[name](), **options) for _ in range(2))
    expected, pieces = whole.run(DATA), [relay.run(DATA[:2])]
    with engine_for(network(dropout=0.3), DATA, METHODS[name](), executor=kind(), **options) as engine:
        engine.load_state_dict({} if rank else through_a_file(relay.state_dict()))
        pieces += [engine.run(DATA[2:3]), engine.run(DATA[3:9])]
        relay.load_state_dict(through_a_file(engine.state_dict()))
        rest = engine.run(DATA[9:])
    assert relay.run(DATA[9:]) == rest
    assert {
        key: [each for piece in [*pieces, rest] for each in piece.get(key, [])] for key in expected
    } == expected
    assert_same_weights(engine.model, whole.model, exact=True)
    assert_same_weights(relay.model, whole.model, exact=True)


@pytest.mark.parametrize("delay", [0, 1, 4])
@pytest.mark.parametrize("name", METHODS)
@pytest.mark.sampled("delay")
def test_every_method_gives_the_serial_result_and_checkpoints_move_both_ways(trio, name, delay):
    trio.call(serial_then_ranks_then_serial, name, delay, Distributed)


@pytest.mark.parametrize("name", ["backprop", "dni-critic", "unlocked", "dfa", "features-replay"])
def test_transfers_in_one_fixed_order_give_the_serial_result(trio, name):
    trio.call(serial_then_ranks_then_serial, name, 2, InFixedOrder)


def reading_alone(rank):
    serial, (x, y) = engine_for(network(), DATA), DATA[0]
    model = network()
    if rank:  # the starting weights must be rank 0's
        nn.init.ones_(model[-1].bias)
    with engine_for(model, DATA, executor=Distributed(), trace=True) as engine:
        for reader in range(3):
            for read in (lambda each: each.predict(x).tolist(), lambda each: each.diagnose(x, y)):
                assert engine.run(() if rank else DATA[:2]) == serial.run(DATA[:2])
                if rank == reader:
                    assert read(engine) == read(serial)
    return {span.task.op.stage for span in engine.timeline.spans}


def test_one_rank_reads_current_weights_while_the_others_go_on(trio):
    assert trio.call(reading_alone)[0] == {0, 1, 2, 3}


def large_messages(rank):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 1024), nn.Tanh(), nn.Linear(1024, 4))
    data = batches(3, size=300, dtype=torch.float32)
    serial = engine_for(model, data, methods.Backprop(), after=["0", "1"])
    with engine_for(model, data, methods.Backprop(), after=["0", "1"], executor=Distributed()) as engine:
        assert engine.run(data) == serial.run(data)
    assert_same_weights(engine.model, serial.model, exact=True)


def test_messages_larger_than_a_frame_arrive_whole(trio):
    trio.call(large_messages)


def replaying(rank):
    order = ["1111", "1011", "1101", "0111", "1010", "1111", "1001", "1111"]
    serial = engine_for(network(), DATA, free_running=order)
    with engine_for(network(), DATA, free_running=order, executor=Distributed()) as engine:
        assert engine.run(DATA, 8) == serial.run(DATA, 8)
    assert_same_weights(engine.model, serial.model, exact=True)


def test_a_recorded_order_replays(trio):
    trio.call(replaying)


def building(rank, stages, options):
    engine_for(network(stages), DATA, executor=Distributed(), **options[rank % len(options)])


@pytest.mark.parametrize(
    ("stages", "options", "message"),
    [
        (2, [{}], "3 ranks need as many stages"),
        (4, [{"free_running": True}], "Free running needs executor=threads"),
        (4, [{"seed": 0}, {"seed": 1}], "differ in: seed"),
    ],
)
def test_what_cannot_work_is_refused_on_every_rank(trio, stages, options, message):
    for error in trio.outcomes(building, stages, options):
        assert isinstance(error, sg.UsageError) and message in str(error)


def stopping(rank):
    def failing():
        yield from DATA[:2]
        raise OSError("the disk went away")

    with acting_engine(3, lambda call: None) as engine:
        with pytest.raises((OSError, sg.StageError), match="went away"):
            engine.run(failing())
        assert (engine.step, engine.executor.stopped) == (2, False)
        engine.run(iter(lambda: DATA[0], None), stop=lambda: engine.model[3][1].calls >= 5)
        return engine.step, engine.executor.stopped


def test_all_ranks_stop_at_one_step_when_the_last_asks_or_the_data_fails(trio):
    ((step, stopped),) = set(trio.call(stopping))
    assert stopped and 5 <= step <= 15


def leads_over_a_slow_stage(rank, method, delay):
    """For each batch that the last stage began, how many the first had begun, by the machine's clock."""
    times = []

    def note(call):
        times.append(time.monotonic())
        time.sleep(0.03 * bool(rank))

    with acting_engine(3 if rank else 0, note, method(), delay=delay) as engine:
        engine.run(DATA * 2)
    return times


@pytest.mark.parametrize(
    ("method", "delay", "least", "most"), [(methods.DNI, 3, 4, 10), (methods.Local, 0, 2, 7)]
)
def test_the_first_stage_runs_ahead_of_a_slow_one_but_only_so_far(trio, method, delay, least, most):
    first, _, last = trio.call(leads_over_a_slow_stage, method, delay)
    assert (
        least <= max(sum(each < moment for each in first) - done for done, moment in enumerate(last)) <= most
    )


def failing_and_recovering(rank, action):
    actions = {
        "raise": lambda call: 1 / (3 - call) and None,
        "nan": lambda call: float("nan" if call == 3 else 1),
    }
    with acting_engine(3, actions[action]) as engine:
        start = through_a_file(engine.state_dict())
        with pytest.raises(sg.StageError) as caught:
            engine.run(iter(lambda: DATA[0], None))
        with pytest.raises(sg.StageError):
            engine.predict(DATA[0][0])
        engine.load_state_dict(start)
        assert engine.run(DATA) == engine_for(network(), DATA).run(DATA)
    return type(caught.value), str(caught.value)


def test_a_stage_error_reaches_every_rank_and_a_saved_state_recovers(trio):
    *others, own = (text for _, text in trio.call(failing_and_recovering, "raise"))
    assert own.startswith("stage 3 (last) failed at step 3. ZeroDivisionError")
    assert others == [f"On rank 2: {own}"] * 2
    assert {kind for kind, _ in trio.call(failing_and_recovering, "nan")} == {sg.NonFiniteError}


def ruining_the_last_update(rank):
    with engine_for(
        network(), DATA, methods.Frozen(), executor=Distributed(), lr_schedule=lambda _: 1e999
    ) as engine:
        engine.run(DATA, 1)


def test_weights_ruined_on_another_rank_fail_the_run_on_all(trio):
    assert all(isinstance(error, sg.NonFiniteError) for error in trio.outcomes(ruining_the_last_update))


def leaving_early(rank):
    with engine_for(network(), DATA, executor=Distributed()) as engine:
        for _ in range(1 if rank == 1 else 2):
            engine.run(DATA[:1])


def test_ranks_that_make_different_calls_get_an_error_and_not_a_hang(trio):
    first, _, last = trio.outcomes(leaving_early)
    assert "out of step" in str(first) and "out of step" in str(last)


def losing_a_rank(rank, number):
    with acting_engine(3, lambda call: call == 3 and os.kill(os.getpid(), number), timeout=2) as engine:
        engine.run(DATA[:1])
        time.sleep(3 * (rank == 0 and number == signal.SIGSTOP))  # a long evaluation is no silence
        engine.run(DATA[:1])
        began = time.monotonic()
        with pytest.raises(ConnectionError) as caught:
            engine.run(DATA)
    return str(caught.value), time.monotonic() - began


@pytest.mark.parametrize(
    ("number", "expected"),
    [(signal.SIGKILL, "connection to rank 1 broke"), (signal.SIGSTOP, "Rank 1 has been silent for 2 s")],
)
def test_a_killed_or_silent_rank_ends_the_job_in_time(pair, number, expected):
    ((message, seconds),) = pair.outcomes(losing_a_rank, number, of=[0])
    assert expected in message and seconds < 5

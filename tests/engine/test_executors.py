import io
import json
import queue
import threading
import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import sg
from sg import methods
from sg.engine.executors import Threads
from tests.networks import EVERY_METHOD, assert_same_weights, batches, engine_for, network

DATA = batches(10)


class Doing(nn.Module):
    """The identity, which calls `action(calls so far)` once `armed`."""

    def __init__(self, action):
        super().__init__()
        self.action, self.armed, self.calls = action, False, 0

    def forward(self, x):
        if not self.armed:
            return x
        self.calls += 1
        result = self.action(self.calls)
        return x * result if isinstance(result, float) else x


def armed_engine(actions, method=None, **options):
    model = network()
    for stage, action in actions.items():
        model[stage].append(Doing(action))
    engine = engine_for(model, DATA, method, **options)
    for stage in actions:
        engine.model[stage][-1].armed = True
    return engine


@pytest.mark.parametrize("delay", [0, 1, 4])
@pytest.mark.parametrize("name", EVERY_METHOD)
@pytest.mark.sampled("delay")
def test_threads_resumed_from_a_serial_checkpoint_match_one_serial_run(name, delay):
    model = network(dropout=0.3)
    options = {"delay": delay, "lr_schedule": lambda step: 0.9**step}
    whole, first = (engine_for(model, DATA, EVERY_METHOD[name](), **options) for _ in range(2))
    expected = whole.run(DATA)
    before = first.run(DATA[:3])
    saved = io.BytesIO()
    torch.save(first.state_dict(), saved)
    saved.seek(0)
    second = engine_for(model, DATA, EVERY_METHOD[name](), executor=Threads(3), **options)
    second.load_state_dict(torch.load(saved, weights_only=True))
    after = second.run(DATA[3:])
    assert_same_weights(second.model, whole.model, exact=True)
    assert {key: before.get(key, []) + after.get(key, []) for key in expected} == expected


def test_dropout_depends_on_the_seed_and_spares_the_default_generator():
    engines = [
        engine_for(network(dropout=0.5), DATA, seed=seed, method=methods.Backprop()) for seed in (0, 1)
    ]
    state = torch.get_rng_state()
    assert engines[0].run(DATA)["loss"] != engines[1].run(DATA)["loss"]
    assert torch.equal(state, torch.get_rng_state())


class Checkpointed(nn.Sequential):
    def forward(self, x):
        # No submodule is called, so only the graph shows that this recomputes.
        return checkpoint(
            lambda x: F.dropout(F.linear(x, self[0].weight, self[0].bias), 0.4).tanh(), x, use_reentrant=False
        )


def checkpointed_pair():
    layers = [(nn.Linear(5, 5), nn.Dropout(0.4), nn.Tanh()) for _ in range(3)]
    head = nn.Linear(5, 4)
    return [
        nn.Sequential(*(kind(*each) for each in layers), head).double()
        for kind in (nn.Sequential, Checkpointed)
    ]


def test_checkpointed_stages_recompute_the_same_dropout_masks_on_threads():
    plain, checkpointed = checkpointed_pair()
    engines = engine_for(plain, DATA), engine_for(checkpointed, DATA, executor=Threads(3))
    for engine in engines:
        engine.run(DATA * 3)
    assert_same_weights(engines[0].model, engines[1].model)
    assert [engine.stages[0].part.uses_rng["backward"] for engine in engines] == [False, True]


def test_checkpointing_is_refused_where_it_would_use_newer_weights():
    with pytest.raises(sg.StageError, match="newer weights"):
        engine_for(checkpointed_pair()[1], DATA, methods.Delayed()).run(DATA)


def test_stages_really_run_at_once():
    meeting = threading.Barrier(2, timeout=20)
    waits = {0: lambda call: call == 3 and meeting.wait(), 1: lambda call: call == 2 and meeting.wait()}
    assert len(armed_engine(waits, executor=Threads(2)).run(DATA)["loss"]) == len(DATA)


def test_a_slow_stage_bounds_how_far_the_data_runs_ahead():
    # A counter that the guard could see into would put the loader in lock step.
    leads, done = [], queue.SimpleQueue()
    engine = armed_engine(
        {2: lambda call: time.sleep(0.004) or done.put(call)}, methods.Local(), executor=Threads(2)
    )

    def counted():
        for fed, batch in enumerate(DATA * 4):
            leads.append(fed - done.qsize())
            yield batch

    engine.run(counted())
    assert 2 <= max(leads) <= 5


@pytest.mark.parametrize("executor", ["serial", "threads"])
def test_a_failing_stage_stops_the_run_and_is_named(executor):
    engine = armed_engine({1: lambda call: 1 / (3 - call) and None}, executor=executor)
    endless = iter(lambda: DATA[0], None)
    with pytest.raises(sg.StageError, match=r"stage 1 \(up to 1\) failed at step 3. ZeroDivisionError"):
        engine.run(endless)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("sg-stage")]
    with pytest.raises(sg.StageError, match="middle of a step"):
        engine.state_dict()


@pytest.mark.parametrize("executor", ["serial", "threads"])
def test_a_non_finite_gradient_names_its_stage_and_step(executor):
    engine = armed_engine({1: lambda call: float("nan") if call == 4 else 1.0}, executor=executor)
    with pytest.raises(sg.NonFiniteError, match=r"stage 1 .*sg_norm became nan at step 4"):
        engine.run(DATA)


def test_a_last_update_that_ruins_the_weights_is_caught():
    engine = engine_for(network(), DATA, methods.Backprop(), lr_schedule=lambda step: float("inf"))
    with pytest.raises(sg.NonFiniteError, match="weights became non-finite by step 1"):
        engine.run(DATA, 1)


@pytest.mark.parametrize("executor", ["serial", "threads"])
def test_failing_data_and_a_stop_request_both_leave_whole_steps(executor):
    def failing():
        yield from DATA[:4]
        raise OSError("the disk went away")

    engine, reference = engine_for(network(), DATA, executor=executor), engine_for(network(), DATA)
    with pytest.raises(OSError, match="went away"):
        engine.run(failing())
    answers = iter([False, False, True])
    engine.run(DATA[4:], stop=answers.__next__)
    assert engine.step == 6
    engine.run(DATA[6:])
    reference.run(DATA)
    assert_same_weights(engine.model, reference.model, exact=True)


@pytest.mark.parametrize("method", [methods.DNI, methods.Local])
def test_free_running_passes_a_slow_stage_and_serial_replays_it(method):
    slow = {1: lambda call: time.sleep(0.03)}
    free = armed_engine(slow, method(), executor=Threads(3), delay=8, free_running=True)
    free.run(DATA * 3)
    turns = [sum(word[stage] == "1" for word in free.order.taken) for stage in range(4)]
    assert turns[1] < min(turns[0], turns[3])
    replay = engine_for(network(), DATA, method(), delay=8, free_running=free.order.taken)
    replay.run(DATA * 3)
    assert_same_weights(replay.model, free.model, exact=True)


@pytest.mark.parametrize(
    ("method", "width", "cores", "expected"),
    [
        (methods.DNI, 256, 2, "threads"),
        (methods.DNI, 256, 1, "serial"),
        (methods.DNI, 8, 2, "serial"),
        (methods.Backprop, 256, 2, "serial"),
    ],
)
def test_threads_are_chosen_where_they_pay(method, width, cores, expected):
    torch.set_num_threads(cores)
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(3)), nn.Linear(width, 4))
    example = torch.randn(64, width), torch.randint(4, (64,))
    engine = sg.Engine(
        model,
        example=example,
        method=method("linear") if method is methods.DNI else method(),
        kernels="default",
    )
    engine.run([example])
    assert (engine.executor.name, torch.get_num_threads()) == (expected, cores)


def test_the_trace_has_every_operation_and_the_observed_staleness(tmp_path):
    engine = engine_for(network(), DATA, delay=2, trace=True, executor="threads")
    engine.run(DATA)
    statistics = engine.timeline.save(tmp_path)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(event["name"] == "train" for event in events) == 4 * len(DATA)
    assert [each["max_staleness"] for each in statistics.values()] == [2, 2, 2, 0]
    assert all(0 < each["busy_share"] <= 1 for each in statistics.values())
    assert (tmp_path / "timeline.png").read_bytes().startswith(b"\x89PNG")

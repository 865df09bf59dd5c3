import random
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

import sg
from sg.engine.executors import Threads
from sg.stages.schedule import BATCH, Op, PlanContext, Schedule, checked
from tests.networks import EVERY_METHOD, assert_same_weights, batches, engine_for, network

METHODS = st.sampled_from(sorted(EVERY_METHOD))


@given(METHODS, st.integers(1, 9), st.integers(0, 6), st.integers(0, 30))
def test_every_read_follows_its_write_and_few_messages_wait(name, stages, delay, restart):
    method = EVERY_METHOD[name]()
    schedule = Schedule(lambda batch: method.plan(PlanContext(stages, delay, batch)))
    waiting = set()
    for step in range(80):
        if step == restart:
            schedule = Schedule(schedule._plan_of, step, [batch for _, _, batch in waiting])
        for task in schedule.next_tick():
            for key in task.inputs:
                if key[0] != BATCH:
                    waiting.remove(key)
            waiting.update(task.outputs)
        assert all(step - batch < stages * delay for _, _, batch in waiting)


@given(METHODS, st.integers(1, 6), st.integers(0, 5), st.integers(1, 5), st.integers(0, 1000))
def test_any_timing_gives_the_serial_result(name, stages, delay, threads, seed):
    data, model = batches(7), network(stages)
    serial = engine_for(model, data, EVERY_METHOD[name](), delay=delay)
    jittered = engine_for(model, data, EVERY_METHOD[name](), delay=delay, executor=Threads(threads))
    pauses = random.Random(seed)
    for stage in jittered.stages:
        stage.part.module.register_forward_pre_hook(lambda *_: time.sleep(pauses.choice([0, 0, 0.002])))
    assert serial.run(data) == jittered.run(data)
    assert_same_weights(serial.model, jittered.model, exact=True)


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ((Op(0, "a", ("x",)),), "before anything writes"),
        ((Op(0, "a", (BATCH,), (("x", 1),)),), "Nothing reads"),
        ((Op(0, "a", (), (("x", 1),)), Op(0, "b", (), (("x", 1),))), "Two operations"),
        ((Op(0, "a", lag=1),), "must read a message of lag 0"),
        ((Op(0, "a", (BATCH,), (("x", 1),), lag=1), Op(1, "b", ("x",))), "before anything writes"),
    ],
)
def test_a_plan_that_cannot_run_is_refused(plan, message):
    with pytest.raises(sg.UsageError, match=message):
        checked(plan)

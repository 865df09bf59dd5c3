"""Clipping and accumulation, among CUDA graphs."""

import copy
from functools import partial

import pytest

import sg
from sg import methods
from tests.streams.cases import assert_same_state, batches, build, plain
from tests.streams.simulated import SimulatedStreams

DATA = batches(22)


@pytest.mark.parametrize("method", [methods.Backprop, partial(methods.DNI, "linear"), methods.Delayed])
@pytest.mark.parametrize(
    "recipe", [{"accumulate": 1}, {"accumulate": 3}, {"accumulate": 2, "optimizer": sg.optim.muon}]
)
def test_every_stage_is_captured_and_resumes_to_the_serial_result(method, recipe):
    reference, first, second = (
        build(each, plain, DATA, method=method(), clip=0.1, **recipe)
        for each in ("serial", SimulatedStreams(), SimulatedStreams())
    )
    reference.run(DATA)
    first.run(DATA[:11])
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    second.run(DATA[11:])
    assert_same_state(second, reference)
    assert first.executor.describe()["eager"] == second.executor.describe()["eager"] == {}

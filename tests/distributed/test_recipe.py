"""Clipping and accumulation, on ranks."""

import copy

import pytest

from sg.engine.executors import Distributed
from tests.networks import EVERY_METHOD, assert_same_weights, batches, engine_for, network

DATA = batches(10)


def resumed_on_ranks(rank, name, accumulate):
    def engine(executor):
        return engine_for(
            network(), DATA, EVERY_METHOD[name](), executor=executor, clip=0.1, accumulate=accumulate
        )

    reference = engine("serial")
    reference.run(DATA)
    with engine(Distributed(60)) as first:
        first.run(DATA[:5])
        state = copy.deepcopy(first.state_dict())
    with engine(Distributed(60)) as second:
        second.load_state_dict(state)
        second.run(DATA[5:])
        second.state_dict()
    assert_same_weights(second.model, reference.model, exact=True)


@pytest.mark.parametrize(("name", "accumulate"), [("backprop", 1), ("backprop", 3), ("dni-linear", 3)])
def test_a_resume_in_mid_accumulation_gives_the_serial_result(trio, name, accumulate):
    trio.call(resumed_on_ranks, name, accumulate)

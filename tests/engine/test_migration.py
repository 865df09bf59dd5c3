"""A state of format 1 goes on exactly, whichever messages it has in flight."""

import copy

import pytest

import sg
from sg import methods
from sg.methods.base import locked_plan
from tests.networks import EVERY_METHOD, assert_same_weights, batches, engine_for, network

DATA = batches(8)
KINDS_IN_FORMAT_1 = {"predictor_grads": "lesson", "predictor_input": "seen", "input_target": "example"}


@pytest.mark.parametrize("name", ["dni-mlp", "sparse", "unlocked"])
def test_messages_of_format_1_get_their_new_names(name):
    whole, resumed = (engine_for(network(), DATA, EVERY_METHOD[name](), delay=2) for _ in range(2))
    whole.run(DATA[:4])
    state = copy.deepcopy(whole.state_dict()) | {"format_version": 1}
    assert any(kind in KINDS_IN_FORMAT_1 for stage in state["stages"] for kind, _ in stage["mailbox"])
    for stage in state["stages"]:
        messages = stage["mailbox"].items()
        stage["mailbox"] = {
            (KINDS_IN_FORMAT_1.get(kind, kind), step): each for (kind, step), each in messages
        }
    resumed.load_state_dict(state)
    assert resumed.run(DATA[4:]) == whole.run(DATA[4:])
    assert_same_weights(resumed.model, whole.model, exact=True)


def test_a_state_from_a_later_release_is_refused():
    engine = engine_for(network(), DATA)
    with pytest.raises(sg.UsageError, match="format 99"):
        engine.load_state_dict(engine.state_dict() | {"format_version": 99})


def test_a_method_written_for_the_first_release_still_runs():
    class Forwarding(methods.Worker):
        def descend(self, number, tape, gradient):
            return self.backward(number, tape, gradient)

    class Own(methods.Method):
        def workers(self, stages, example):
            return [Forwarding(stage) for stage in stages]

        def plan(self, turn):
            return locked_plan(turn, backward="descend")

    own, backprop = (engine_for(network(), DATA, method) for method in (Own(), methods.Backprop()))
    assert own.run(DATA) == backprop.run(DATA)

"""State that the stages share, on the simulated GPU."""

import pytest

import sg
from tests.engine.test_shared_state import unforeseen_on_step
from tests.habits import DATA, HABITS, outcome, prepared
from tests.streams.simulated import SimulatedStreams

pytestmark = pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")


# The simulation is slow, so these stand for the other habits.
NAMES = ["late mixup", "on_step anneals late", "torch scheduler", "teacher", "late hook, delayed"]
NAMES += ["late side channel", "rare python draw", "rising dropout"]


@pytest.mark.parametrize("name", NAMES)
def test_streams_give_the_serial_result(name):
    assert outcome(HABITS[name], SimulatedStreams())[0] == outcome(HABITS[name], "serial")[0]


def test_on_step_hears_what_it_hears_on_serial():
    def calls(executor):
        steps = []
        prepared(lambda _: None, executor)[1].run((DATA * 3)[:35], on_step=lambda *call: steps.append(call))
        return steps

    assert calls(SimulatedStreams()) == calls("serial")


def test_a_change_by_an_on_step_that_is_called_late_is_refused():
    with pytest.raises(sg.StageError, match="on_step changed 'scale'"):
        outcome(unforeseen_on_step, SimulatedStreams())

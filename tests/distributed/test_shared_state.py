"""State that the stages share, on ranks."""

import pytest

import sg
from sg.engine.executors import Distributed
from tests.habits import HABITS, outcome

WORKING = ["schedule anneals", "python draws in stage 0", "rare python draw", "rare torch draw"]
REFUSED = [
    "late mixup",
    "late mixup in place",
    "average of weights",
    "late hook",
    "side channel",
    "python draws",
]


def compared(rank, name):
    found, expected = (outcome(HABITS[name], executor)[0] for executor in (Distributed(60), "serial"))
    return found[:2] == expected[:2]


@pytest.mark.parametrize("name", WORKING)
def test_ranks_give_the_serial_result(trio, name):
    assert all(trio.call(compared, name))


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_reach_another_rank_is_refused(trio, name):
    errors = trio.outcomes(compared, name)
    assert all(isinstance(each, sg.UsageError | sg.StageError) and "rank" in str(each) for each in errors), (
        errors
    )

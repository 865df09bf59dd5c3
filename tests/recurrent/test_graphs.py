"""Recurrent steps replay from CPU graphs with tokens, a carried state and a curriculum."""

from functools import partial

import pytest
import torch

import sg
from sg.engine.executors import Serial, Threads
from sg.methods import RecurrentDNI
from sg.models import RNN
from sg.recurrent.curriculum import Level
from tests.networks import assert_same_weights

STEPS = 60


def tokens():
    batches = [(each[:, :-1], each[:, 1:].clone()) for each in torch.randint(2, 6, (STEPS, 4, 7))]
    batches[30][1][0, 2:] = -100
    return batches, {}


def carried():
    ends = torch.zeros(STEPS, 4, 6, dtype=torch.bool)
    ends[20, 0, 3] = ends[35, 1, 5] = True  # inside a window, and at the end of a batch
    return [((x, marks), y) for (x, y), marks in zip(tokens()[0], ends, strict=True)], {}


def carried_once():
    ends = torch.zeros(STEPS, 4, 6, dtype=torch.bool)
    ends[:40, :, -1] = ends[41:, :, -1] = True
    return [((x, marks), y) for (x, y), marks in zip(tokens()[0], ends, strict=True)], {}


def curriculum():
    return [(each, each) for each in torch.randint(2, 4, (2 * STEPS, 8, 3))], {"curriculum": "copy"}


@pytest.mark.parametrize("task", [tokens, carried, carried_once, curriculum])
def test_graphs_give_the_eager_result(task):
    (batches, settings), results = task(), []
    for executor in (Serial(), Threads(2), Serial(graphs=False)):
        torch.manual_seed(0)
        model = RNN((6,), 6, width=8, embedding=4)
        options = {
            "method": RecurrentDNI(window=2, **settings),
            "optimizer": partial(torch.optim.Adam, lr=0.05),
        }
        engine = sg.Engine(model, [], example=batches[0], executor=executor, **options)
        results.append((model, engine.run(batches), engine.gauges(), executor.describe()["graph_steps"]))
    *others, (expected, metrics, gauges, _) = results
    for model, *reported, _ in others:
        assert_same_weights(model, expected, exact=True)
        assert reported == [metrics, gauges]
    assert results[0][-1] >= 15
    assert gauges.get("solved_length", 2) >= 2


@pytest.mark.parametrize("task", ["copy", "repeat_copy"])
@pytest.mark.parametrize("width", [2, 5])
def test_a_level_counts_its_episodes_labels(task, width):
    level, symbols = Level(task, length=3, repeats=2), torch.randint(2, 4, (4, width))
    assert level.labels_in_each_step(symbols) == (level.episode(symbols)[1] != -100).sum(0).tolist()

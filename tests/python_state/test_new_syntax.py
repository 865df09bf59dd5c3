"""Lazy imports and frozen dicts, in a model's code and in its batches."""

import copy
import sys

import pytest
import torch
from torch import nn

import sg
from sg.engine.executors import Serial, Threads
from tests.networks import assert_same_weights

pytestmark = pytest.mark.skipif(sys.version_info < (3, 15), reason="needs Python 3.15")

SOURCE = """
from torch import nn
lazy from math import sqrt

class Block(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.settings = frozendict(scales=[1.0])

    def forward(self, x):
        return super().forward(x).tanh() * sqrt(self.settings["scales"][0])
"""


def network():
    exec(SOURCE, scope := {"__name__": "users_model"})
    return nn.Sequential(scope["Block"](), scope["Block"](), nn.Linear(4, 3))


def test_they_keep_graphs_and_overlap_and_a_change_inside_is_followed():
    batch, model = (torch.randn(8, 4), torch.randint(3, (8,))), network()
    reference = copy.deepcopy(model)
    for each, executor in ((model, Threads(2)), (reference, Serial(graphs=False))):
        with sg.Engine(each, ["0", "1"], example=batch, executor=executor) as engine:
            engine.run([batch] * 16)
            each[0].settings["scales"][0] = 4.0
            engine.run([batch] * 4)
            if each is model:
                assert engine.describe()["lock_step"] is None and executor.describe()["graph_steps"]
    assert_same_weights(model, reference, exact=True)


class ByName(nn.Sequential):
    def forward(self, x):
        return super().forward(x)


def test_a_batch_may_be_a_frozen_dict():
    x, y, model = torch.randn(8, 4), torch.randint(3, (8,)), ByName(*network())
    reference = copy.deepcopy(model)
    for each, inputs in ((model, eval("frozendict")(x=x)), (reference, {"x": x})):
        sg.Engine(each, ["0", "1"], example=(inputs, y), executor="serial").run([(inputs, y)] * 3)
    assert_same_weights(model, reference, exact=True)

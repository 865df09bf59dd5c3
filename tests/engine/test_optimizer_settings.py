"""What users do to parameters and optimisers in a plain loop gives the same weights in the engine."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sg
from sg import methods
from sg.engine.executors.cpu_graphs import graphs
from tests.networks import CLASSES, FEATURES, assert_same_weights, batches, engine_for, network

DATA = batches(16)
ADAM = partial(torch.optim.AdamW, lr=0.01, eps=1e-3, fused=True)


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(graphs, "PATIENCE", 2)


def plain_loop(model, optimizer, data):
    for x, y in data:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()


def assert_like_a_plain_loop(change, at, factory=ADAM, model=None):
    model = model or network(2)
    engine = engine_for(model, DATA, methods.Backprop(), after=[], optimizer=factory)
    optimizer = factory(model.parameters())
    engine.run(DATA[:at]), plain_loop(model, optimizer, DATA[:at])
    change(engine.model, engine.stages[0].part.learner.optimizer), change(model, optimizer)
    engine.run(DATA[at:]), plain_loop(model, optimizer, DATA[at:])
    assert_same_weights(engine.model, model)
    return engine


def setting(**settings):
    return lambda model, optimizer: optimizer.param_groups[0].update(settings)


def regroup(model, optimizer):
    optimizer.add_param_group({"params": [optimizer.param_groups[0]["params"].pop()], "lr": 0.1})


def halve_in_place(parameter):
    parameter.grad.mul_(0.5).sub_(0.01)


CHANGES = {
    "lr": setting(lr=0.05),
    "weight_decay": setting(weight_decay=1.0),
    "betas": setting(betas=(0.5, 0.9)),
    "maximize": setting(maximize=True),
    "regroup": regroup,
    "reset": lambda model, optimizer: optimizer.state.clear(),
    "tensor hook": lambda model, _: model[1].weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01)),
    "accumulate hook": lambda model, _: model[1].weight.register_post_accumulate_grad_hook(halve_in_place),
}


@pytest.mark.parametrize("at", [0, 8])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_followed_with_graphs_on(name, at):
    engine = assert_like_a_plain_loop(CHANGES[name], at)
    assert engine.executor.describe()["graph_steps"]


def test_a_schedule_goes_on_from_a_rate_that_the_user_changed():
    def engine_with(schedule):
        return engine_for(network(2), DATA, methods.Backprop(), lr_schedule=schedule)

    expected, engine = engine_with(lambda t: 0.9**t * (0.5 if t >= 8 else 1)), engine_with(lambda t: 0.9**t)
    expected.run(DATA), engine.run(DATA[:8])
    for stage in engine.stages:
        stage.part.learner.optimizer.param_groups[0]["lr"] *= 0.5
    engine.load_state_dict(copy.deepcopy(engine.state_dict()))
    engine.run(DATA[8:])
    assert_same_weights(engine.model, expected.model)


class LateExpert(nn.Module):
    late = False

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(FEATURES, CLASSES), nn.Linear(FEATURES, CLASSES)

    def forward(self, x):
        return self.first(x) + self.second(x) if self.late else self.first(x)


def test_momentum_starts_late_for_a_parameter_that_was_unused():
    sgd = partial(torch.optim.SGD, lr=0.1, momentum=0.9, dampening=0.3)
    model = nn.Sequential(LateExpert()).double()
    assert_like_a_plain_loop(lambda model, _: setattr(model[0], "late", True), 3, sgd, model)


def test_an_optimiser_without_a_rate_trains_but_takes_no_factor():
    adafactor = pytest.importorskip("transformers.optimization").Adafactor
    assert_like_a_plain_loop(lambda *_: None, 8, adafactor)
    with pytest.raises(sg.UsageError, match="lr=None"):
        engine_for(network(), DATA, optimizer=adafactor, lr_schedule=lambda step: 0.5 ** (step // 100))
    with pytest.raises(sg.UsageError, match="lr=None"):
        engine_for(network(), DATA, methods.DNI(predictor_lr_factor=2), optimizer=adafactor)

"""The variants of delayed gradients against their rules, written out with SGD's momentum and no engine."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import grad

import sg
from sg import methods
from tests.methods.test_reference_steps import DATA, STAGES, run_apart, slopes
from tests.networks import assert_same_weights, engine_for, network

# With momentum, correcting the optimiser's steps differs from correcting the gradients.
SGD = partial(torch.optim.SGD, lr=0.05, momentum=0.8, weight_decay=0.01)


class Stepper:
    def __init__(self, layer):
        self.layer, self.optimizer = layer, SGD(layer.parameters())
        self.last = [torch.zeros_like(each) for each in layer.parameters()]

    @torch.no_grad()
    def step(self, gradients, error_feedback=False):
        weights = list(self.layer.parameters())
        before = [each.clone() for each in weights]
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient
        self.optimizer.step()
        new = [weight - old for weight, old in zip(weights, before, strict=True)]
        if error_feedback:
            for weight, old, now, previous in zip(weights, before, new, self.last, strict=True):
                weight.copy_(old + 2 * now - previous)
        self.last = new

    def ahead(self, steps):
        """A copy of the layer with predicted weights, which shares its BatchNorm statistics."""
        twin = copy.deepcopy(self.layer, {id(each): each for each in self.layer.buffers()})
        for weight, last in zip(twin.parameters(), self.last, strict=True):
            weight.data += steps * last
        return twin


def check(method, delay, expected):
    engine = engine_for(network(STAGES), DATA, method, optimizer=SGD, delay=delay)
    engine.run(DATA)
    assert_same_weights(engine.model, expected)


@pytest.mark.parametrize("delay", [0, 1, 2])
@pytest.mark.parametrize("compensation", ["none", "error_feedback", "look_ahead"])
@pytest.mark.parametrize("constant", [False, True])
def test_stashed_weights(constant, compensation, delay):
    model, history = network(STAGES), []
    steppers = [Stepper(layer) for layer in model]
    lags = [delay if constant else delay * (STAGES - 1 - k) for k in range(STAGES)]
    for step, (x, y) in enumerate(DATA):
        used = [
            each.ahead(lag * (compensation == "look_ahead")) for each, lag in zip(steppers, lags, strict=True)
        ]
        loss = F.cross_entropy(torch.nn.Sequential(*used)(x), y)
        history.append([slopes(loss, layer) for layer in used])
        for k, lag in enumerate(lags):
            if step >= lag:
                steppers[k].step(history[step - lag][k], lag > 0 and compensation == "error_feedback")
    check(methods.Delayed(constant=constant, compensation=compensation), delay, model)


def test_look_ahead_with_recomputation():
    model, stored, sent = network(STAGES), [], {}
    steppers = [Stepper(layer) for layer in model]
    for step, (x, y) in enumerate(DATA):
        used = [each.ahead(STAGES - 1 - k) for k, each in enumerate(steppers)]
        inputs, outputs = run_apart(used, x)
        stored.append(inputs)
        loss = F.cross_entropy(outputs[-1], y)
        (sent[STAGES - 2, step],) = grad(loss, inputs[-1], retain_graph=True)
        steppers[-1].step(slopes(loss, used[-1]))
        for k in range(STAGES - 1):
            if (old := step - (STAGES - 1 - k)) >= 0:
                twin = copy.deepcopy(model[k])
                output = twin(stored[old][k])
                steppers[k].step(slopes(output, twin, sent[k, old]))
                (sent[k - 1, old],) = grad(output, stored[old][k], sent[k, old])
    check(methods.Delayed(recompute=True, compensation="look_ahead"), 1, model)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"compensation": "lookahead"}, "look_ahead"), ({"constant": True, "recompute": True}, "set recompute")],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(sg.UsageError, match=message):
        methods.Delayed(**settings)

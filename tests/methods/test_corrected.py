"""Corrected synthetic gradients against the rule, written out with plain SGD and no engine."""

import copy
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import grad

import sg
from sg import methods
from sg.methods import residuals
from tests.methods.test_reference_steps import (
    SIZE,
    STAGES,
    Tiny,
    descend,
    head_losses,
    predictor,
    slopes,
    squared_error,
    start,
)
from tests.networks import CLASSES, FEATURES, WIDTH, assert_same_weights, batches, engine_for, network

DATA = batches(3, SIZE) * 6  # batches recur, so that some of a residual persists
EXACT = {"learn_scale": False, "damping": False}


def dot(first, second):
    return sum((one * other).sum() for one, other in zip(first, second, strict=True)).item()


def running_mean(values):
    return sum(0.98**age * value for age, value in enumerate(reversed(values)))


def mix(first, a, second, b):
    return [a * one + b * other for one, other in zip(first, second, strict=True)]


class Rule:
    """One stage's signal, from the whole history."""

    def __init__(self, method, lag):
        self.method, self.lag = method, lag
        self.sent, self.arrived, self.residuals, self.scale, self.shares = [], [], [], 1.0, []

    def signal(self, synthetic, true):
        method, scale = self.method, self.scale
        self.sent.append((synthetic, true, scale))
        old = len(self.sent) - 1 - self.lag
        if old < 0 or old % method.every:
            return [scale * each for each in synthetic]
        old_synthetic, old_true, old_scale = self.sent[old]
        self.arrived.append((old_synthetic, old_true))
        self.residuals.append(mix(old_true, 1, old_synthetic, -old_scale))
        if method.learn_scale:
            size = running_mean([dot(each, each) for each, _ in self.arrived])
            self.scale = min(1, max(0, running_mean([dot(*pair) for pair in self.arrived]) / size))
        self.shares.append(self.persistence() if method.damping and self.lag > 1 else 1)
        return mix(synthetic, scale, self.residuals[-1], method.every * self.shares[-1])

    def persistence(self):
        lasting, size = (
            running_mean([dot(*pair) for pair in zip(self.residuals, self.residuals[apart:], strict=False)])
            for apart in (1 + math.ceil(self.lag / self.method.every), 1)
        )
        return min(1, max(0.05, lasting / size if size > 0 else 0))


def guess_of(each, activation, y):
    """The predicted gradient, the predictor's own loss, and the weight of its squared error."""
    if isinstance(each, Tiny):
        return each(activation, y), None, 1.0
    losses = head_losses(each, activation.requires_grad_(), y)
    (guess,) = grad(losses.sum(), activation, create_graph=True)
    return guess, losses.mean(), activation.detach().square().mean(1, keepdim=True)


@pytest.mark.parametrize(
    ("method", "delay"),
    [
        *((methods.Corrected(Tiny, **EXACT), delay) for delay in (0, 1, 2)),
        *((methods.Corrected(), delay) for delay in (0, 1, 2)),
        (methods.Corrected(Tiny, damping=False), 1),
        (methods.Corrected(fit_critic=True, learn_scale=False), 1),
        (methods.Corrected(every=2), 1),
        (methods.Corrected(Tiny, every=3, **EXACT), 2),
    ],
)
def test_the_rule(method, delay):
    engine, model, predictors = start(method, predictor, delay=delay, lr_schedule=lambda step: 0.95**step)
    rules = [Rule(method, (STAGES - 1 - k) * delay) for k in range(STAGES - 1)]
    fits = {}
    for step, (x, y) in enumerate(DATA):
        outputs = [x := layer(x) for layer in model]
        loss = F.cross_entropy(outputs[-1], y)
        updates = [(model[-1], slopes(loss, model[-1]))]
        for layer, output, each, rule in zip(model, outputs, predictors, rules, strict=False):
            guess, own_loss, weight = guess_of(each, output.detach(), y)
            synthetic = slopes(output, layer, guess.detach() / SIZE)
            updates.append((layer, rule.signal(synthetic, slopes(loss, layer))))
            if own_loss is not None:
                updates.append((each, slopes(own_loss, each)))
            if (own_loss is None or method.fit_critic) and step % method.every == 0:
                (target,) = grad(loss, output, retain_graph=True)
                error = squared_error(guess * weight**0.5, target * weight**0.5)
                fits.setdefault(step + rule.lag, []).append((each, slopes(error, each)))
        for module, update in updates + fits.pop(step, []):
            descend(module, update, 0.95**step)
    engine.run(DATA)
    assert_same_weights(engine.model, model)
    for stage, expected in zip(engine.stages, predictors, strict=False):
        assert_same_weights(predictor(stage.helpers), expected)
    if method == methods.Corrected() and delay:
        assert any(0 < rule.scale < 1 for rule in rules)
        assert any(0.05 < share < 1 for rule in rules for share in rule.shares)


def clip(module, grad_output):
    return (grad_output[0].clamp(-0.01, 0.01),)


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("kind", ["auto", Tiny])
def test_the_signals_sum_to_the_true_gradients(kind, hooked):
    """Under SGD, the weights end where the true gradients along their path would have taken them."""
    method, sgd = methods.Corrected(kind, damping=False), partial(torch.optim.SGD, lr=0.1)
    engine = engine_for(network(STAGES), DATA, method, optimizer=sgd, delay=2)
    for injector in engine.injectors.values() if hooked else ():
        injector.register_full_backward_pre_hook(clip)
    total = [each.detach().clone() for each in engine.model.parameters()]
    for x, y in DATA:
        value = x
        for layer in engine.model[:-1]:
            value = layer(value)
            value.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01) if hooked else gradient)
        total = mix(total, 1, slopes(F.cross_entropy(engine.model[-1](value), y), engine.model), -0.1)
        engine.run([(x, y)])
    found = list(engine.model.parameters())
    assert not torch.allclose(found[0], total[0], atol=1e-4)
    # The residuals that are still on their way.
    for stage, state in zip(engine.stages, engine.state_dict()["stages"], strict=True):
        for residual in state["mailbox"].values():
            descend(stage.module, residual["stage"], 2)
    torch.testing.assert_close(found, total)


def test_at_delay_0_it_is_backprop():
    ours, backprop = (
        engine_for(network(), DATA, each, delay=0) for each in (methods.Corrected(), methods.Backprop())
    )
    ours.run(DATA), backprop.run(DATA)
    assert_same_weights(ours.model, backprop.model)


@pytest.mark.parametrize(("period", "expected"), [(math.inf, 1.0), (30, 0.51), (10, 0.05)])
def test_persistence_sees_through_noise(period, expected):
    """A vector that turns once in `period` steps has cos(2π 5 / period) / cos(2π / period) left."""
    draws = torch.Generator().manual_seed(0)
    first, second = torch.randn(2, 5000, generator=draws)
    state = residuals.persistence_state(first, lateness=4)
    for step in range(300):
        angle = 2 * math.pi * step / period
        noise = 2 * torch.randn(5000, generator=draws)
        share = residuals.persistence(state, first * math.cos(angle) + second * math.sin(angle) + noise)
    assert share.item() == pytest.approx(expected, abs=0.03)


class Routed(nn.Module):
    """A sparse table, a layer that only some batches use, and one that none does."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(2, WIDTH, sparse=True)
        self.always, self.sometimes, self.never = (nn.Linear(FEATURES, WIDTH) for _ in range(3))

    def forward(self, x):
        value = self.table((x[:, 0] > 0).long()) + self.always(x)
        return value + self.sometimes(x) if x[0, 0] > 0 else value


def test_sparse_and_missing_gradients():
    torch.manual_seed(0)
    model, data = nn.Sequential(Routed(), nn.Linear(WIDTH, CLASSES)).double(), batches(14)
    assert len({bool(x[0, 0] > 0) for x, _ in data}) == 2
    method = methods.Corrected()
    engine = engine_for(model, data, method, after=["0"], optimizer=partial(torch.optim.SGD, lr=0.05))
    critic, rule = copy.deepcopy(predictor(engine.stages[0].helpers)), Rule(method, lag=1)

    def dense(loss):
        pairs = zip(slopes(loss, model[0]), model[0].parameters(), strict=True)
        return [torch.zeros_like(weight) if each is None else each.to_dense() for each, weight in pairs]

    for x, y in data:
        output = model[0](x)
        local, loss = head_losses(critic, output, y).mean(), F.cross_entropy(model[1](output), y)
        updates = rule.signal(dense(local), dense(loss)), slopes(loss, model[1]), slopes(local, critic)
        for module, update in zip((*model, critic), updates, strict=True):
            descend(module, update)
    engine.run(data)
    assert_same_weights(engine.model, model)


@pytest.mark.parametrize("every", [0, 1.5])
def test_every_must_be_a_count(every):
    with pytest.raises(sg.UsageError, match="every must be"):
        methods.Corrected(every=every)

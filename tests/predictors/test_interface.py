"""A predictor of the user's own, and what `decouple` does about the traps of a loop."""

import copy
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import grad
from torch.utils.checkpoint import checkpoint

import sg
from sg import methods
from tests.predictors.test_any_loss import (
    RATE,
    assert_same,
    case,
    descend,
    engine_for,
    focal,
    network,
    own_loop,
)

clip = nn.utils.clip_grad_norm_


class Stateful(sg.predictors.Predictor):
    def __init__(self, site):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(site.features))
        self.register_buffer("mean", torch.zeros(site.features))

    def forward(self, activation, labels, context):
        return activation * self.weight + self.mean, self.weight.square().sum()

    def distance(self, prediction, target):
        return (prediction - target).abs().sum()

    def update(self, activation, labels, target):
        self.mean.lerp_(target.mean(0), 0.5)

    def optimizer(self, parameters):
        return torch.optim.SGD(parameters, lr=0.01)

    def lr_schedule(self, step):
        return 1 / (1 + step)


@pytest.mark.parametrize("driver", ["engine", "decouple"])
def test_a_predictors_own_loss_distance_state_optimiser_and_schedule(driver):
    (loss, data), model = case("cross-entropy"), network()
    weight, mean = torch.ones(6, dtype=torch.float64), torch.zeros(6, dtype=torch.float64)
    for step, (x, y) in enumerate(data):
        hidden = model[:2](x)
        leaf = hidden.detach().requires_grad_()
        target, *update = grad(loss(model[2](leaf), y), [leaf, *model[2].parameters()])
        predicted = leaf.detach() * weight + mean
        descend(model[:2], grad(hidden, list(model[:2].parameters()), predicted / len(x)))
        descend(model[2], update)
        slope = ((predicted - len(x) * target).sign() * leaf.detach()).mean(0) + 2 * weight
        weight, mean = weight - 0.01 / (1 + step) * slope, (mean + target.sum(0)) / 2
    if driver == "engine":
        trained = engine_for(network(), data, loss, methods.DNI(Stateful), ["1"])
        trained.run(data)
    else:
        trained = own_loop(network(), data, loss, ["1"], factor=8.0, predictor=Stateful)
    assert_same(trained.model, model)


@pytest.mark.parametrize("method", [methods.DNI, methods.Corrected])
def test_a_late_update_of_state_survives_a_restart(method):
    loss, data = case("cross-entropy")
    whole, first, second = (engine_for(network(), data, loss, method(Stateful), delay=2) for _ in range(3))
    whole.run(data * 2), first.run(data)
    second.load_state_dict(first.state_dict())
    second.run(data)
    assert_same(second.model, whole.model)
    assert whole.workers[0].predictor.members[0].mean.any()


class Constant(nn.Module):
    def __init__(self, site):
        super().__init__()

    def forward(self, activation, labels):
        return torch.full_like(activation, 1e4)


def test_the_agreement_is_measured_and_a_useless_gradient_is_named(caplog):
    loss, data = case("cross-entropy")
    options = {"cuts": ["1"], "optimizer": partial(torch.optim.SGD, lr=1e-9)}
    engine = engine_for(network(), data, loss, methods.DNI(Constant), **options)
    expected, metrics = engine.diagnose(*data[0]), engine.run(data[:1] * 200)
    for name in ("cosine", "norm_ratio"):
        assert metrics[f"cut/1/target_{name}"][0] == pytest.approx(expected[f"cut/1/{name}"])
    assert caplog.text.count("cut '1' is of no use") == 1
    caplog.clear()
    engine_for(network(), data, loss, cuts=["1"]).run(data[:1] * 200)
    assert not caplog.text
    net = own_loop(network(), data[:1], loss, ["1"], factor=-2.0, predictor=Constant)
    assert net.agreement()["cut/1/target_cosine"] == pytest.approx(expected["cut/1/cosine"])


def after_backward(**options):
    loss, ((x, y), *_) = case("cross-entropy")
    net = sg.decouple(network(), ["0", "1"], example=x, loss=loss, **options)
    with net.conditioned_on(y):
        loss(net(x), y).backward()
    return net


def norm(module):
    return torch.cat([each.grad.flatten() for each in module.parameters()]).norm()


@pytest.mark.parametrize("foreach", [None, True])
def test_clipping_the_network_takes_the_models_norm(foreach):
    net = after_backward()
    expected = norm(net.model)
    torch.testing.assert_close(clip(net.parameters(), 1e-3, foreach=foreach), expected)
    assert norm(net.model) == pytest.approx(1e-3, rel=1e-3) and norm(net.predictors) > 1e-3
    clip(net.predictors.parameters(), 1e-4, foreach=foreach)
    assert norm(net.predictors) == pytest.approx(1e-4, rel=1e-2)


@pytest.mark.parametrize(
    ("options", "loss", "given", "message"),
    [
        ({"loss": F.cross_entropy}, F.cross_entropy, lambda y: (y + 1) % 4, "no multiple"),
        ({"loss": F.cross_entropy}, focal, lambda y: y, "no multiple"),
        ({"num_classes": 4}, F.cross_entropy, lambda y: (y + 1) % 4, "not those of the loss"),
        ({"num_classes": 4}, focal, lambda y: y, "loss="),
    ],
)
def test_other_labels_or_another_loss_are_refused(options, loss, given, message):
    x, y = case("cross-entropy")[1][0]
    net = sg.decouple(network(), ["0"], example=x, **options)
    with net.conditioned_on(given(y)), pytest.raises(sg.UsageError, match=message):
        loss(net(x), y).backward()


def test_without_the_loss_masked_labels_still_have_no_effect():
    (x, y), found = case("cross-entropy")[1][0], []
    for junk in (0, 1):
        net, labels = sg.decouple(network(), ["0"], example=x, num_classes=4), y.clone()
        labels[1::2] = junk
        with net.conditioned_on(labels):
            F.cross_entropy(net(x)[::2], labels[::2]).backward()
        found.append([each.grad for each in net.parameters()])
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("frozen", [False, True])
def test_predictors_that_nothing_updates_are_refused(frozen):
    loss, data = case("cross-entropy")
    net = sg.decouple(network(), ["0"], example=data[0][0], loss=loss)
    net.predictors.requires_grad_(not frozen)
    optimizer = torch.optim.SGD(net.model.parameters(), lr=RATE)
    with nullcontext() if frozen else pytest.raises(sg.UsageError, match=r"net\.parameters\(\)"):
        for x, y in data * 3:
            net.zero_grad()
            with net.conditioned_on(y):
                loss(net(x), y).backward()
            optimizer.step()


def test_a_tie_that_is_thawed_inside_a_reentrant_checkpoint_is_refused():
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 3)
            self.second.weight = self.first.weight

        def forward(self, x):
            return checkpoint(
                lambda each: self.second(self.first(each)), x.requires_grad_(), use_reentrant=True
            )

    net = sg.decouple(Tied(), "first", example=torch.ones(2, 3), tied="freeze")
    net(torch.ones(2, 3))
    net.model.first.weight.requires_grad_()
    with pytest.raises(sg.LeakError, match=r"first\.weight"):
        net(torch.ones(2, 3))


def test_a_copy_of_a_network_trains_alike():
    net = after_backward()
    twin, (x, y) = copy.deepcopy(net), case("cross-entropy")[1][1]
    for each in (net, twin):
        each.zero_grad()
        with each.conditioned_on(y):
            F.cross_entropy(each(x), y).backward()
    assert clip(twin.parameters(), 1) == clip(net.parameters(), 1)


def test_a_deep_chain_of_predictors_that_start_at_zero_is_not_refused():
    x, y = torch.randn(8, 4), torch.randint(4, (8,))
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(16)))
    net = sg.decouple(model, sg.Every(), example=x, num_classes=4, predictor="linear")
    optimizer = torch.optim.Adam(net.parameters(), lr=0.1)
    for _ in range(20):
        optimizer.zero_grad()
        with net.conditioned_on(y):
            F.cross_entropy(net(x), y).backward()
        optimizer.step()
    assert model[0].weight.grad.any()

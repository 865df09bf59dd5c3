"""In the user's own loop, a library predictor's work is replayed. Nothing but the speed may show that."""

import copy
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sg
from sg.predictors import MLP, Critic, Linear
from sg.replay import module_calls

STEPS = 9


def batch(step, rows=6):
    generator = torch.Generator().manual_seed(step)
    labels = torch.randint(3, (rows,), generator=generator)
    labels[step % rows] = -100
    return torch.randn(rows, 2, 4, 4, generator=generator), labels


def network(predictor="auto", **options):
    torch.manual_seed(0)
    layers = nn.Conv2d(2, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(16, 8), nn.ReLU(), nn.Linear(8, 3)
    return sg.decouple(
        nn.Sequential(*layers), ["1", "4"], example=batch(0)[0], num_classes=3, predictor=predictor, **options
    )


def gradients(net, steps=STEPS, before=lambda net, step: None, rows=lambda step: 6, bf16=False):
    """Of every step, under a loss whose factor keeps changing."""
    optimizer, seen = torch.optim.SGD(net.parameters(), 0.05), []
    for step in range(steps):
        before(net, step)
        x, y = batch(step, rows(step))
        optimizer.zero_grad()
        with net.conditioned_on(y), torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            loss = F.cross_entropy(net(x.to(net.model[0].weight.dtype)), y)
        (loss * (1 + step % 3)).backward()
        seen += [each.grad.clone() for each in net.parameters() if each.grad is not None]
        optimizer.step()
    return [*seen, torch.tensor(list(net.agreement().values()))]


def replays(net):
    return [cut.calls.replayed for cut in net.predictors.cuts]


def assert_as_eager(make, monkeypatch, **options):
    net = make()
    found = gradients(net, **options)
    monkeypatch.setattr(module_calls, "PATIENCE", 10**6)
    eager = make()
    torch.testing.assert_close(found, gradients(eager, **options), rtol=0, atol=0)
    assert replays(eager) == [0, 0]
    return replays(net)


@pytest.mark.parametrize("loss", [None, F.cross_entropy, nn.CrossEntropyLoss()])
@pytest.mark.parametrize("predictor", [Critic, Linear, partial(MLP, hidden=8, batch_norm=True)])
def test_replays_equal_eager_steps(predictor, loss, monkeypatch):
    assert assert_as_eager(partial(network, predictor, loss=loss), monkeypatch) == [4, 4]


def test_under_autocast_and_with_two_batch_sizes(monkeypatch):
    counts = assert_as_eager(network, monkeypatch, steps=14, rows=lambda step: 5 + step % 2, bf16=True)
    assert counts == [4, 4]


def head(net):
    return net.predictors.cuts[1].predictor.members[0]


CHANGES = {
    "a setting": lambda net: setattr(head(net), "label_weight", 0.25),
    "a layer": lambda net: head(net).deep.__setitem__(1, nn.Tanh()),
    "a module's hook": lambda net: head(net).direct.register_forward_hook(lambda *call: call[2] * 2),
    "a weight's hook": lambda net: head(net).direct.weight.register_hook(lambda gradient: gradient * 2),
    "a frozen weight": lambda net: head(net).direct.weight.requires_grad_(False),
    "a frozen predictor": lambda net: head(net).requires_grad_(False),
    "new storage": lambda net: setattr(head(net).direct.weight, "data", head(net).direct.weight.data * 2),
    "the dtype": lambda net: net.double(),
    "the mix": lambda net: setattr(net, "backprop_mix", 0.5),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_the_recording_holds_at_once(change, monkeypatch):
    def before(net, step):
        if step == STEPS - 2:
            CHANGES[change](net)

    assert min(assert_as_eager(network, monkeypatch, before=before)) >= 2


def test_a_setting_of_the_loss_holds_for_the_pass_that_saw_it():
    def late_gradients(predictor):
        loss, (x, y) = nn.CrossEntropyLoss(), batch(0)
        gradients(net := network(predictor, loss=loss))
        net.zero_grad()
        values = []
        for loss.label_smoothing in (0.0, 0.5):
            with net.conditioned_on(y):
                values.append(loss(net(x), y))
        sum(values).backward()
        return [each.grad for each in net.model.parameters()], replays(net)

    (found, count), (expected, _) = map(late_gradients, (Critic, type("Own", (Critic,), {})))
    assert count == [5, 5]
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_the_users_own_code_runs_in_every_step():
    calls = []

    class Counting(Critic):
        def forward(self, *arguments):
            calls.append("predictor")
            return super().forward(*arguments)

    def loss(output, labels):
        return F.cross_entropy(output, labels)

    gradients(network(Counting))
    assert len(calls) == 2 * STEPS
    gradients(net := network(loss=loss))
    assert replays(net) == [0, 0]


def test_a_bad_label_has_its_message_in_a_replay():
    gradients(net := network(Linear))
    x, y = batch(0)
    with net.conditioned_on(y.clamp_min(0) + 3, loss_scale=1.0):
        loss = net(x).mean()
    with pytest.raises(sg.UsageError, match="Labels run from 0 to 2"):
        loss.backward()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
def test_a_copy_replays_on_its_own_weights(duplicate):
    gradients(net := network())
    twin = duplicate(net)
    torch.testing.assert_close(gradients(twin), gradients(net), rtol=0, atol=0)
    assert replays(twin) == [4, 4]

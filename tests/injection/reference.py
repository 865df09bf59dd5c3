"""A small network, a small predictor, and one DNI step written without sg."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import sg


class Guess(nn.Module):
    """Linear in the activation and the label, and not zero at the start."""

    def __init__(self, site):
        super().__init__()
        self.layer = nn.Linear(site.features, site.features)
        self.label = nn.Linear(1, site.features)

    def forward(self, activation, labels):
        if labels is None:
            return self.layer(activation)
        summary = labels.reshape(len(labels), -1)[:, :1].clamp_min(-1).to(activation.dtype)
        return self.layer(activation) + self.label(summary)


class Zero(nn.Module):
    def __init__(self, site):
        super().__init__()

    def forward(self, activation, labels):
        return torch.zeros_like(activation)


def three_stages(outputs=4):
    return nn.Sequential(
        nn.Sequential(nn.Linear(5, 6), nn.Tanh()),
        nn.Sequential(nn.Linear(6, 7), nn.Tanh()),
        nn.Linear(7, outputs),
    )


def batch(size=12):
    return torch.randn(size, 5), torch.randint(4, (size,))


def decoupled(model=None, **options):
    options = {"num_classes": 4, "predictor": Guess, **options}
    return sg.decouple(model or three_stages(), ["0", "1"], example=torch.zeros(2, 5), **options)


def gradients(module):
    return [None if each.grad is None else each.grad.clone() for each in module.parameters()]


def step(net, x, y, loss=F.cross_entropy, forward=None, **stated):
    net.zero_grad()
    with net.conditioned_on(y, **stated):
        value = loss((net if forward is None else forward)(x), y)
    value.backward()
    return gradients(net)


def by_hand(net, x, y, loss=F.cross_entropy, mix=0.0, scale=1.0):
    """The gradients of `net.parameters()`, from each stage's own backward pass on a plain copy."""
    twin = copy.deepcopy(net)
    twin.zero_grad()
    first, second, last = twin.remove()
    guesses = [each for each in twin.modules() if isinstance(each, Guess)]
    weight = scale / len(x)
    h0 = first(x)
    in1 = h0.detach().requires_grad_()
    h1 = second(in1)
    in2 = h1.detach().requires_grad_()
    loss(last(in2), y).backward()
    for output, received, guess in [(h1, in2, guesses[1]), (h0, in1, guesses[0])]:
        predicted, target = guess(output.detach(), y), received.grad
        (abs(weight) * (predicted - target / weight).square().sum()).backward()
        if output.requires_grad:
            output.backward((1 - mix) * weight * predicted.detach() + mix * target)
    return gradients(twin)


def assert_same(ours, theirs, tolerance=1e-5):
    assert [each is None for each in ours] == [each is None for each in theirs]
    assert any(each is not None and each.any() for each in theirs)
    for one, other in zip(ours, theirs, strict=True):
        if one is not None:
            assert (one - other).norm() <= tolerance * other.norm()

"""A user's parts. Tests edit them by patching."""

import random
from itertools import count
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

ACTIVATION, DROPOUT, SMOOTHING, SCALE = nn.ReLU, 0.2, 0.0, 1.0


class Stateful(nn.Module):
    steps = 0

    def __init__(self):
        super().__init__()
        self.order = torch.from_numpy(np.random.permutation(16))
        self.anneal = SimpleNamespace(temperature=1.0)
        self.generator = np.random.default_rng(0)

    def forward(self, x):
        if self.training and torch.is_grad_enabled():
            self.steps += 1
            self.anneal.temperature *= 0.99
            x = x * (1 + (np.random.rand() + random.random() + self.generator.random()) / 10)
        return x[:, self.order] * min(1, (1 + self.steps) / 50) / self.anneal.temperature


class Annealed(nn.Module):
    """Python state with no draws, which ranks allow."""

    def __init__(self):
        super().__init__()
        self.temperature = 1.0

    def forward(self, x):
        if self.training and torch.is_grad_enabled():
            self.temperature *= 0.99
        return x / self.temperature


class Scaled(nn.Module):
    def forward(self, x):
        return x * SCALE


def network(kind="plain"):
    middle = {"stateful": Stateful, "annealed": Annealed}.get(kind, Scaled)()
    if kind == "hidden":
        calls = count(1)
        middle.register_forward_hook(
            lambda module, _, x: x * (1 + next(calls)) / 10 if module.training else x
        )
    layers = nn.Linear(64, 16), ACTIVATION(), nn.Dropout(DROPOUT), middle, nn.Linear(16, 10)
    return nn.Sequential(nn.Flatten(), *layers)


def loss(output, labels):
    return F.cross_entropy(output, labels, label_smoothing=SMOOTHING)

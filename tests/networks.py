"""Small networks, batches and methods for the engine's tests."""

import copy

import torch
from torch import nn

import sg
from sg import methods

CLASSES, WIDTH, FEATURES = 4, 6, 5

EVERY_METHOD = {
    "backprop": methods.Backprop,
    "frozen": methods.Frozen,
    "dni-linear": lambda: methods.DNI("linear"),
    "dni-mlp": lambda: methods.DNI("mlp"),
    "dni-critic": methods.DNI,
    "dni-handover": lambda: methods.DNI("mlp", warmup_steps=2, handover_steps=2),
    "sg-prop": methods.SGProp,
    "sobolev": methods.Sobolev,
    "sparse": lambda: methods.Sparse(p=0.6),
    "unlocked": lambda: methods.Unlocked(p=0.7, input_hidden=8),
    "local": methods.Local,
    "local-shared": lambda: methods.Local(share_readout=True, refresh=2),
    "ddg": methods.Delayed,
    "features-replay": lambda: methods.Delayed(recompute=True),
    "error-feedback": lambda: methods.Delayed(constant=True, compensation="error_feedback"),
    "look-ahead": lambda: methods.Delayed(compensation="look_ahead"),
    "corrected": methods.Corrected,
    "corrected-sparingly": lambda: methods.Corrected(every=2, fit_critic=True),
    "dfa": methods.DFA,
}


def network(stages=4, dropout=0.0, dtype=torch.float64):
    torch.manual_seed(1)
    hidden = [
        nn.Sequential(
            nn.Linear(WIDTH if k else FEATURES, WIDTH, bias=False), nn.BatchNorm1d(WIDTH), nn.Tanh()
        )
        for k in range(stages - 1)
    ]
    if dropout:
        hidden = [layer.append(nn.Dropout(dropout)) for layer in hidden]
    return nn.Sequential(*hidden, nn.Linear(WIDTH if hidden else FEATURES, CLASSES)).to(dtype)


def batches(count, size=8, dtype=torch.float64):
    draws = torch.Generator().manual_seed(2)
    return [
        (
            torch.randn(size, FEATURES, generator=draws).to(dtype),
            torch.randint(CLASSES, (size,), generator=draws),
        )
        for _ in range(count)
    ]


def engine_for(model, data, method=None, **options):
    """An engine on a copy of `model`."""
    options = {"executor": "serial", "kernels": "default"} | options
    return sg.Engine(copy.deepcopy(model), example=data[0], method=method, **options)


def assert_same_weights(first, second, exact=False):
    tolerance = {"rtol": 0, "atol": 0} if exact else {"rtol": 1e-7, "atol": 1e-9}
    torch.testing.assert_close(first.state_dict(), second.state_dict(), **tolerance)

"""Ways to train a `Specimen`, whose results the tests compare."""

import io
import random
from functools import partial

import numpy as np
import torch
from torch import nn

import sg
from sg import methods
from sg.trees import call_with, map_tensors

SGD = partial(torch.optim.SGD, lr=0.05, momentum=0.5)


def seed_all(seed=0):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def plain_loop(specimen):
    model, loss = specimen.model, specimen.loss
    optimizer = SGD(nn.ModuleList([model, loss] if isinstance(loss, nn.Module) else [model]).parameters())
    seed_all()
    for inputs, labels in map_tensors(torch.clone, specimen.batches):
        optimizer.zero_grad()
        loss(call_with(model, inputs), labels).backward()
        optimizer.step()
    return model


def engine_of(specimen, method=None, **options):
    options = {"executor": "serial", "kernels": "default", "optimizer": SGD} | options
    method = method or methods.Backprop()
    return sg.Engine(
        specimen.model,
        specimen.cuts,
        example=specimen.batches[0],
        loss=specimen.loss,
        method=method,
        **options,
    )


def trained(specimen, method=None, **options):
    with engine_of(specimen, method, **options) as engine:
        seed_all()
        engine.run(specimen.batches)
        engine.state_dict()  # brings every stage's weights to every rank
    return specimen.model


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def trained_with_a_restart(make, method, after=3, **options):
    """The second half runs on a model that has never seen a batch."""
    first, second = make(), make()
    engine = engine_of(first, method(), **options)
    seed_all()
    engine.run(first.batches[:after])
    state, engine = through_a_file(engine.state_dict()), engine_of(second, method(), **options)
    engine.load_state_dict(state)
    engine.run(second.batches[after:])
    return second

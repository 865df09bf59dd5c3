"""The default predictor on every architecture of the zoo."""

from functools import partial

import pytest
import torch

import sg
from sg.predictors import Critic
from sg.trees import call_with

zoo = pytest.importorskip("tests.zoo")
SGD = partial(torch.optim.SGD, lr=0.01)


def trained(name):
    found = zoo.specimen(name).double() if name in COMPARED else zoo.specimen(name)
    options = {"example": found.batches[0], "loss": found.loss, "tied": "freeze", "optimizer": SGD}
    engine = sg.Engine(found.model, found.cuts, delay=0, executor="serial", **options)
    return engine, engine.run(found.batches)


COMPARED = ["bloom", "llama", "roberta", "resnet", "swin"]


@pytest.mark.parametrize("name", zoo.ZOO)
def test_every_cut_gets_a_critic_and_a_gradient(name):
    engine, metrics = trained(name)
    for worker in engine.workers[:-1]:
        assert isinstance(worker.predictor.members[0], Critic)
        assert max(metrics[f"cut/{worker.stage.cut}/sg_norm"]) > 0


@pytest.mark.parametrize("name", COMPARED)
def test_decouple_gives_the_engines_weights(name):
    found = zoo.specimen(name).double()
    net = sg.decouple(found.model, found.cuts, example=found.batches[0][0], loss=found.loss, tied="freeze")
    assert all(len(cut.predictor.members) == 1 for cut in net.predictors.cuts)
    optimizer = SGD(net.parameters())
    for inputs, labels in found.batches:
        optimizer.zero_grad()
        with net.conditioned_on(labels):
            found.loss(call_with(net, inputs), labels).backward()
        optimizer.step()
    torch.testing.assert_close(
        found.model.state_dict(), trained(name)[0].model.state_dict(), rtol=1e-5, atol=1e-6
    )

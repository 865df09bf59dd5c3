"""The engine on models of every form, against `sg.decouple` in a plain loop."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import sg
from sg import methods
from sg.losses import default_loss
from sg.models import CNN, GPT, ResNet
from tests.networks import assert_same_weights, batches, engine_for, network

SGD = partial(torch.optim.SGD, lr=0.01, momentum=0.9)


def images():
    return [(torch.randn(size, 3, 8, 8).double(), torch.randint(4, (size,))) for size in (6, 6, 3, 6)]


def tokens(keywords=False):
    data = []
    for shape in [(3, 7), (3, 7), (2, 5), (4, 6)]:
        x, y = torch.randint(11, shape), torch.randint(11, shape)
        mask = torch.ones_like(x)
        mask[0, -2:], y[0, -2:] = 0, -100
        data.append(({"input_ids": x, "attention_mask": mask} if keywords else x, y))
    return data


class Pair(nn.Linear):
    def forward(self, x, mask):
        hidden = super().forward(x)
        return {"left": hidden.tanh(), "right": hidden.sin(), "mask": mask}


class Nested(nn.Module):
    """A dict at the cut, a mask that goes round it, and an in-place operation right after it."""

    def __init__(self):
        super().__init__()
        self.body = nn.ModuleDict({"pair": Pair(5, 6), "middle": nn.Linear(6, 6)})
        self.head = nn.Linear(6, 4)

    def forward(self, x, mask):
        pair = self.body["pair"](x, mask)
        return self.head(self.body["middle"](pair["left"].relu_() + pair["right"]).tanh() * mask)


def gpt2():
    sizes = {"n_layer": 2, "n_embd": 8, "n_head": 2, "vocab_size": 11, "bos_token_id": 0, "eos_token_id": 0}
    quiet = {"attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **quiet))


def hugging_face_resnet():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], num_labels=4)
    return transformers.ResNetForImageClassification(config)


CASES = {
    "fcn": lambda: (network(), sg.Every(), batches(5), 4),
    "cnn": lambda: (CNN((3, 8, 8), 4, channels=4), sg.Every(), images(), 4),
    "resnet": lambda: (ResNet((3, 8, 8), 4, blocks=3, width=4), sg.Balanced(3), images(), 4),
    "gpt": lambda: (GPT((7,), 11, blocks=2, width=8, heads=2), ["block*"], tokens(), 11),
    "nested": lambda: (Nested(), ["body.*"], [((x, (x[:, :1] > -1).double()), y) for x, y in batches(4)], 4),
    "hf-resnet": lambda: (hugging_face_resnet(), ["resnet.encoder.stages.*"], images(), 4),
    "hf-gpt2": lambda: (gpt2(), ["transformer.h.*"], tokens(keywords=True), 11),
}


def own_loop(model, after, data, loss=default_loss, **options):
    net = sg.decouple(model, after, example=data[0][0], tied="freeze", **options)
    optimizer = SGD(net.parameters())
    for x, y in data:
        optimizer.zero_grad()
        with net.conditioned_on(y):
            loss(sg.trees.call_with(net, x), y).backward()
        optimizer.step()
    return net


@pytest.mark.parametrize("case", CASES)
def test_the_engine_at_delay_0_matches_the_users_own_loop(case):
    model, after, data, classes = CASES[case]()
    model.double()
    options = {"after": after, "delay": 0, "optimizer": SGD, "tied": "freeze", "executor": "threads"}
    engine = engine_for(model, data, **options)
    engine.run(data)
    net = own_loop(copy.deepcopy(model), after, data, num_classes=classes)
    assert_same_weights(engine.model, net.model)
    first = next(name for name, each in engine.model.named_parameters() if each.requires_grad)
    assert not torch.equal(engine.model.get_parameter(first), model.get_parameter(first))
    ours, theirs = engine.diagnose(*data[0]), net.diagnose(*data[0])
    assert ours and ours == pytest.approx({key: theirs[key] for key in ours}, abs=0.02)


@pytest.mark.parametrize("predictor", ["linear", "mlp", "critic"])
def test_a_scaled_regression_loss_matches_the_users_own_loop(predictor):
    def loss(output, y):
        return 3 * F.mse_loss(output, y)

    data = [(x, x[:, :4].sin()) for x, _ in batches(5)]
    engine = engine_for(network(), data, methods.DNI(predictor), delay=0, optimizer=SGD, loss=loss)
    engine.run(data)
    net = own_loop(network(), sg.Every(), data, loss, regression=True, predictor=predictor)
    assert_same_weights(engine.model, net.model)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(5, 5), nn.Linear(5, 4)

    def forward(self, x):
        hidden = self.first(x)
        return self.second(hidden if hidden.sum() > 0 else -hidden)


def test_a_list_of_stages_is_cut_between_them():
    model, data = Branching().double(), batches(3)
    stages = [nn.Linear(5, 5).double(), model]
    before = stages[0].weight.clone()
    engine = sg.Engine(stages, example=data[0], kernels="default")
    engine.run(data)
    assert engine.cuts == ["0"]
    assert not torch.equal(stages[0].weight, before)


def test_a_layer_in_two_stages_is_refused():
    layer = nn.Linear(5, 5).double()
    with pytest.raises(sg.LeakError, match="tied parameter"):
        sg.Engine([nn.Sequential(layer), nn.Sequential(layer)], example=batches(1)[0])


def test_diagnostics_are_true_and_change_nothing():
    data, model = batches(6), network(dropout=0.0)
    watched, plain = (
        engine_for(model, data, methods.Local(hidden=0)),
        engine_for(model, data, methods.Local(hidden=0)),
    )
    for batch in data:
        watched.run([batch])
        measures = watched.diagnose(*batch)
    plain.run(data)
    assert_same_weights(watched.model, plain.model, exact=True)
    (x, y), trained = data[-1], watched.model
    hidden = trained[:2](x)
    (true,) = torch.autograd.grad(F.cross_entropy(trained[2:](hidden), y), hidden)
    (local,) = torch.autograd.grad(watched.workers[1].heads[0].losses(hidden, y).mean(), hidden)
    assert measures["cut/1/cosine"] == pytest.approx(
        F.cosine_similarity(local.flatten(), true.flatten(), 0).item()
    )
    assert measures["cut/1/norm_ratio"] == pytest.approx((local.norm() / true.norm()).item())
    assert measures["cut/1/sign_agreement"] == pytest.approx(
        (local.sign() == true.sign()).double().mean().item()
    )


def test_a_column_of_labels_trains_like_a_row():
    data = batches(3)
    column = [(x, y[:, None].int()) for x, y in data]
    assert engine_for(network(), column).run(column) == engine_for(network(), data).run(data)

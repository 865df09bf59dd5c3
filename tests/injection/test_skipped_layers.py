"""A cut whose layer is skipped, as by LayerDrop, injects at the same place."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sg

X, Y = torch.linspace(-1, 1, 24).reshape(6, 4), torch.arange(6) % 3


class Constant(nn.Module):
    def __init__(self, site):
        super().__init__()
        self.value = nn.Parameter(torch.tensor(1.0 + int(site.cut[-1])))

    def forward(self, activation, labels):
        return self.value * activation


class Dropping(nn.Module):
    kept = (True,) * 4

    def __init__(self, before=torch.tanh, after=lambda x: x):
        super().__init__()
        self.first, self.head = nn.Linear(4, 5), nn.Linear(5, 3)
        self.layers = nn.ModuleList(nn.Linear(5, 5) for _ in range(4))
        self.before, self.after = before, after

    def forward(self, x):
        x = self.before(self.first(x))
        for layer in itertools.compress(self.layers, self.kept):
            x = layer(x)
        return self.head(self.after(x))


def by_hand(model):
    """Each stage descends its own cut's prediction, whichever of its layers run."""
    x = model.before(model.first(X))
    for index, (layer, kept) in enumerate(zip(model.layers, model.kept, strict=True)):
        x = layer(x) if kept else x
        if index in (1, 3):
            if x.requires_grad:
                x.backward((1 + index) * x.detach() / len(X))
            x = x.detach()
    F.cross_entropy(model.head(model.after(x)), Y).backward()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("ends", [{}, {"before": lambda x: x, "after": torch.tanh}])
def test_every_stage_gets_its_synthetic_gradient_whichever_layers_run(ends):
    torch.manual_seed(0)
    model = Dropping(**ends)
    reference = copy.deepcopy(model)
    net = copy.deepcopy(sg.decouple(model, ["layers.1", "layers.3"], example=X, predictor=Constant))
    for kept in itertools.product([False, True], repeat=4):
        net.model.kept = reference.kept = kept
        net.zero_grad(), reference.zero_grad()
        F.cross_entropy(net(X), Y).backward()
        by_hand(reference)
        found, expected = ([each.grad for each in side.parameters()] for side in (net.model, reference))
        torch.testing.assert_close(found, expected)
        measured = {name.split("/")[1] for name in net.diagnose(X, Y)}
        assert measured == {f"layers.{index}" for index in (1, 3) if kept[index]}


def test_it_warns_where_no_module_shows_the_activation():
    model = Dropping(after=torch.tanh)
    net = sg.decouple(model, "layers.1", example=X)
    model.kept = (False,) * 4
    with pytest.warns(UserWarning, match="cut 'layers.1' was skipped"):
        net(X)


class Towers(Dropping):
    def forward(self, x):
        x = F.pad(x, (0, 1))
        return self.head(sum(layer(x) for layer in itertools.compress(self.layers, self.kept)))


@pytest.mark.filterwarnings("ignore:The module before cut")
def test_layers_side_by_side_do_not_stand_in_for_each_other():
    model = Towers()
    reference = copy.deepcopy(model)
    net = sg.decouple(model, "layers.3", example=X, predictor=Constant)
    model.kept = reference.kept = (True, True, True, False)
    for each in (net, reference):
        F.cross_entropy(each(X), Y).backward()
    torch.testing.assert_close(model.layers[2].weight.grad, reference.layers[2].weight.grad)

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sg
from sg.predictors import MLP, Conv, Critic, Linear, Site
from sg.predictors.cut_predictor import CutPredictor

SITES = {
    "vector": Site("cut", (4, 6), num_classes=3),
    "map": Site("cut", (4, 6, 5, 5), feature_axis=1, num_classes=3),
    "tokens": Site("cut", (4, 5, 6), num_classes=3, per_token=True),
    "sequence": Site("cut", (4, 5, 6), num_classes=3),
    "regression": Site("cut", (4, 6), regression_width=2),
}
CASES = [
    (kind, name)
    for kind in (Linear, MLP, Conv, Critic)
    for name, site in SITES.items()
    if kind is not Conv or len(site.shape) > 2
]


def inputs(site, size=4):
    activation = torch.randn(size, *site.shape[1:])
    if site.regression_width:
        return activation, torch.randn(size, site.regression_width)
    return activation, torch.randint(site.num_classes, activation.shape[: 2 if site.per_token else 1])


def randomised(kind, site):
    predictor = CutPredictor([site], kind, seed=0)
    for parameter in predictor.parameters():
        nn.init.normal_(parameter, std=0.3)
    return lambda activation, labels: predictor([activation], labels).gradients[0]


@pytest.mark.parametrize(("kind", "name"), CASES)
def test_each_sample_has_its_own_gradient_which_depends_on_its_label(kind, name):
    predict, (activation, labels) = randomised(kind, SITES[name]), inputs(SITES[name], size=7)
    gradient = predict(activation, labels)
    assert gradient.shape == activation.shape
    torch.testing.assert_close(predict(activation[:1], labels[:1]), gradient[:1], rtol=1e-3, atol=1e-4)
    assert not torch.allclose(predict(activation, (labels + 1) % 3), gradient)


@pytest.mark.parametrize("kind", [Linear, MLP, Conv])
def test_an_unconditioned_predictor_needs_no_labels(kind):
    predict, (activation, labels) = (
        randomised(partial(kind, conditioned=False), SITES["map"]),
        inputs(SITES["map"]),
    )
    assert predict(activation, None).equal(predict(activation, labels))


@pytest.mark.parametrize("name", ["vector", "regression"])
def test_the_critic_gives_the_slope_of_its_own_loss(name):
    critic, (activation, labels) = Critic(SITES[name]).double(), inputs(SITES[name])
    activation, nudge = activation.double(), 1e-6 * torch.randn(activation.shape, dtype=torch.float64)
    gradient, _ = critic(activation, labels)
    change = critic(activation + nudge, labels)[1] - critic(activation - nudge, labels)[1]
    torch.testing.assert_close(change / 2, (gradient * nudge).sum(1), rtol=1e-4, atol=1e-12)


def test_a_large_vocabulary_trains_no_row_for_each_token():
    site = Site("cut", (2, 5, 8), num_classes=50_000, per_token=True)
    predictor = CutPredictor([site], sg.predictors.auto, seed=0)
    assert all(50_000 not in each.shape for each in predictor.parameters())
    activation, labels = inputs(site)
    assert predictor([activation], labels).gradients[0].shape == activation.shape


def test_labels_and_predictions_of_the_wrong_shape_name_the_cut():
    activation, labels = inputs(SITES["vector"])
    with pytest.raises(sg.UsageError, match="cut 'cut' needs labels of shape"):
        randomised(Linear, SITES["vector"])(activation, labels[:1])
    with pytest.raises(sg.UsageError, match=r"cut 'cut' returned \(4, 1\)"):
        randomised(lambda site: nn.Bilinear(6, 2, 1), SITES["regression"])(*inputs(SITES["regression"]))


def test_a_predictor_for_each_cut():
    model = nn.Sequential(nn.Linear(5, 6), nn.Linear(6, 6), nn.Linear(6, 3))
    with pytest.raises(sg.UsageError, match="Unknown cut"):
        sg.decouple(model, [0, 1], example=torch.zeros(2, 5), predictor={"2": "mlp"})
    net = sg.decouple(model, [0, 1], example=torch.zeros(2, 5), predictor={"1": "mlp", "*": "linear"})
    assert [type(each) for each in net.modules() if isinstance(each, Linear | MLP)] == [Linear, MLP]


@pytest.mark.parametrize("kind", ["auto", "linear", "mlp"])
@pytest.mark.parametrize("regression", [False, True])
def test_synthetic_gradients_beat_frozen_layers(kind, regression):
    x = torch.randn(128, 12)
    y = x[:, :2].tanh() if regression else x[:, :3].argmax(1)
    loss = F.mse_loss if regression else F.cross_entropy
    options = {"regression": True} if regression else {"num_classes": 3}

    def final_loss(frozen):
        torch.manual_seed(1)
        model = nn.Sequential(nn.Linear(12, 4), nn.Tanh(), nn.Linear(4, 2 if regression else 3))
        model[0].requires_grad_(not frozen)
        net = sg.decouple(model, [1], example=x, predictor=kind, **options)
        optimizer = torch.optim.Adam(net.parameters(), lr=0.01)
        for _ in range(100):
            optimizer.zero_grad()
            with net.conditioned_on(y):
                loss(net(x), y).backward()
            optimizer.step()
        return loss(net.eval()(x), y).item()

    assert final_loss(frozen=False) < 0.7 * final_loss(frozen=True)


@pytest.mark.parametrize("kind", [Linear, Critic])
@pytest.mark.parametrize("label", [-1, 3])
def test_a_label_out_of_range_is_named(kind, label):
    predictor = CutPredictor([SITES["vector"]], kind, seed=0)
    with pytest.raises(sg.UsageError, match=f"got the label {label}"):
        predictor([torch.randn(4, 6)], torch.tensor([0, -100, label, 2]))

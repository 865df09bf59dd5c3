import copy
from functools import partial
from itertools import pairwise
from types import MappingProxyType

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import sg
from sg.losses import default_loss, main_output
from sg.trees import tensors_in
from tests.injection.reference import Zero, assert_same, batch, gradients, step, three_stages


def flat(activation=nn.ReLU):
    layers = [nn.Linear(5, 6), nn.BatchNorm1d(6), activation(), nn.Linear(6, 6), activation()]
    return nn.Sequential(*layers, nn.Linear(6, 4))


def one_relu_twice():
    relu = nn.ReLU()
    return flat(lambda: relu)


def in_place_after_the_cut():
    return flat(partial(nn.ReLU, inplace=True))


def cuts(model, after, example=None):
    example = torch.zeros(1, 5) if example is None else example
    return list(sg.decouple(model, after, example=example).injectors)


@pytest.mark.parametrize(
    ("make", "after"),
    [
        (flat, ["2", "4"]),
        (flat, [4, 2]),
        (flat, 3),
        (flat, sg.Every(1)),
        (three_stages, ["0.0", "1.1"]),
        (three_stages, ["1.1", "1"]),
        (in_place_after_the_cut, [1, 3]),
        (in_place_after_the_cut, [2, 4]),
        (one_relu_twice, [2, 4]),
        (one_relu_twice, [4]),
        (one_relu_twice, sg.Every(1)),
    ],
)
def test_any_sequential_from_an_example_of_one(make, after):
    model, (x, y) = make(), batch()
    plain = copy.deepcopy(model)
    F.cross_entropy(plain(x), y).backward()
    net = sg.decouple(model, after, example=x[:1], num_classes=4, predictor=Zero)
    step(net, x, y)
    assert not any(each.any() for each in gradients(model)[:-2])
    assert_same(gradients(model)[-2:], gradients(plain)[-2:], 0)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    net.backprop_mix = 1
    assert_same(step(net, x, y), gradients(plain), 0)


def test_decouple_leaves_the_generator_alone_and_its_seed_sets_the_predictors():
    model, (x, _) = nn.Sequential(nn.Linear(5, 6), nn.Dropout(), nn.Linear(6, 4)), batch()
    state, weights = torch.get_rng_state(), []
    for seed in (0, 0, 1):
        net = sg.decouple(model, sg.Every(1), example=x, num_classes=4, predictor="mlp", seed=seed)
        weights.append(nn.utils.parameters_to_vector(net.predictors.parameters()))
        net.remove()
    assert torch.get_rng_state().equal(state)
    assert weights[0].equal(weights[1]) and not weights[0].equal(weights[2])


def chain(*widths):
    return nn.Sequential(*(nn.Sequential(nn.Linear(a, b), nn.Tanh()) for a, b in pairwise(widths)))


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        ("*", ["0", "1", "2", "3"]),
        ("[12].0", ["1.0", "2.0"]),
        (sg.Every(2), ["1", "3"]),
        (sg.Balanced(2), ["2"]),
        (sg.Balanced(5), ["0", "1", "2", "3"]),
    ],
)
def test_patterns_and_rules(after, expected):
    # The layers cost 25, 25, 100, 100 and 50.
    assert cuts(chain(5, 5, 5, 20, 5, 10), after) == expected


def test_every_keeps_norms_and_activations_with_their_layer():
    assert cuts(flat(), sg.Every(1)) == ["2", "4"]
    assert cuts(nn.Sequential(nn.Flatten(), flat()), sg.Every(1)) == ["1.2", "1.4"]


def test_labels_that_no_predictor_could_see_are_refused():
    model = nn.Sequential(nn.Embedding(9, 5), nn.Linear(5, 9), nn.Flatten(0, 1))
    with pytest.raises(sg.UsageError, match="batch axes"):
        sg.decouple(model, "0", example=torch.zeros(2, 3).long(), num_classes=9)


@pytest.mark.parametrize(
    ("after", "message"),
    [
        ("1.O", "Did you mean.*1.0"),
        ("9*", "Unknown cut"),
        ([], "no cut"),
        (sg.Every(0), "least"),
        (sg.Every(9), "most"),
        (sg.Balanced(9), "1 to 3"),
    ],
)
def test_impossible_cuts_are_refused(after, message):
    with pytest.raises(sg.UsageError, match=message):
        cuts(three_stages(), after)


class Wired(nn.Module):
    """Three layers, and optionally a way past the second."""

    def __init__(self, way=None):
        super().__init__()
        self.way = way
        self.first, self.second, self.last = nn.Linear(5, 5), nn.Linear(5, 5), nn.Linear(5, 5)
        if way in ("tied", "tied in a checkpoint"):
            self.last.weight = self.first.weight

    def forward(self, x):
        early = self.first(x)
        late = self.second(early)
        if self.way == "tied in a checkpoint":
            return checkpoint(self.last, late, use_reentrant=True)
        if self.way == "borrowed":
            late = late @ self.first.weight
        if self.way == "early output":
            return self.last(late), early
        return self.last(late + early if self.way == "skip" else late)


def test_survey_gives_shapes_costs_and_crossings():
    first, second = sg.survey(Wired("skip"), torch.zeros(2, 5))
    assert (first.name, first.shapes, first.crossings) == ("first", [(2, 5)], [])
    assert [first.cost_share, second.cost_share] == pytest.approx([1 / 3, 2 / 3])
    assert second.crossings == ["a skip path from after 'first'"]


@pytest.mark.parametrize(
    ("way", "options", "message"),
    [
        ("skip", {}, "cut 'second' by a skip path from after 'first'.*no path skips: first"),
        ("tied", {}, "first.weight = last.weight"),
        ("tied in a checkpoint", {}, "first.weight = last.weight"),
        ("borrowed", {"tied": "untie"}, "first.weight.*module of its own"),
        ("tied", {"tied": "untie", "predictor": "lienar"}, "linear"),
        ("tied", {"tied": "freeze", "predictor": "conv"}, "feature map"),
        ("tied", {"tied": "freeze", "num_classes": 1}, "num_classes"),
        ("tied", {"tied": "frozen"}, "freeze"),
        (None, {"backprop_mix": 2}, "between"),
    ],
)
def test_a_refusal_names_the_cause_and_leaves_the_model_as_it_was(way, options, message):
    model = Wired(way)
    model.second.eval()

    def facts():
        parameters = model.named_parameters(remove_duplicate=False)
        return (
            [(name, id(each), each.requires_grad, each.grad, each.tolist()) for name, each in parameters],
            [(each.training, list(vars(each)), dict(each._forward_hooks)) for each in model.modules()],
        )

    before = facts()
    with pytest.raises(sg.UsageError, match=message):
        sg.decouple(model, "second", example=torch.zeros(2, 5), **options)
    assert facts() == before


def test_leaks_that_appear_later_are_refused():
    x, y = batch()
    net = sg.decouple(Wired(), "second", example=x)
    net.model.way = "skip"
    with pytest.raises(sg.LeakError, match="skip path"):
        net(x)
    net = sg.decouple(Wired("tied"), "second", example=x, tied="freeze")
    assert step(net, x, y)[0] is None
    net.requires_grad_(True)
    with pytest.raises(sg.LeakError, match="tied parameter"):
        net(x)


def test_an_early_output_may_be_read_but_not_trained_on():
    x, y = batch()
    net = sg.decouple(Wired("early output"), "second", example=x, predictor=Zero)
    assert not step(net, x, y, lambda output, y: F.cross_entropy(output[0], y))[0].any()
    with pytest.raises(sg.LeakError, match="early output"):
        step(net, x, y, lambda output, y: F.cross_entropy(output[0], y) + output[1].sum())


class Fork(nn.Linear):
    def forward(self, x, mask):
        hidden = super().forward(x)
        return {"mask": mask, "halves": (hidden[:, :2], hidden[:, 2:].tanh())}


class Forked(nn.Module):
    def __init__(self):
        super().__init__()
        self.fork, self.head = Fork(5, 6), nn.Linear(6, 4)

    def forward(self, x, *, mask):
        parts = self.fork(x, mask)
        return self.head(torch.cat(parts["halves"], 1) * parts["mask"])


class Ones(Zero):
    def forward(self, activation, labels):
        return torch.ones_like(activation)


def test_keyword_inputs_and_a_cut_with_several_tensors():
    model, (x, y), mask = Forked(), batch(), torch.rand(12, 6)
    parts = model.fork(x, mask)["halves"]
    expected = torch.autograd.grad((parts[0].sum() + parts[1].sum()) / 12, list(model.fork.parameters()))
    net = sg.decouple(model, "fork", example={"x": x, "mask": mask}, predictor=Ones)
    assert_same(step(net, x, y, forward=partial(net, mask=mask))[:2], expected)


def test_a_hook_on_a_cut_sees_and_replaces_the_synthetic_gradient():
    (x, y), seen = batch(), []
    net = sg.decouple(three_stages(), "0", example=x, predictor=Ones)
    net.injectors["0"].register_full_backward_pre_hook(lambda _, grads: seen.extend(grads) or (grads[0] * 0,))
    assert not step(net, x, y)[0].any()
    torch.testing.assert_close(seen, [torch.full((12, 6), 1 / 12)])


def test_tensors_are_found_in_a_read_only_mapping():
    logits = torch.zeros(2, 3)
    output = MappingProxyType({"loss": torch.zeros(()), "logits": [logits]})
    assert len(tensors_in(output)) == 2 and main_output(output) is logits


def test_the_default_loss_never_broadcasts():
    output, y = torch.randn(6, 1), torch.randn(6)
    torch.testing.assert_close(default_loss(output, y), (output[:, 0] - y).square().mean())
    with pytest.raises(sg.UsageError, match="shape"):
        default_loss(torch.randn(6, 6), y)

"""Outputs and loops on which a head could run another loss than the user's."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import sg
from sg.engine.executors import Serial
from sg.predictors import MLP, Critic
from tests.predictors.test_any_loss import (
    WIDTH,
    assert_same,
    case,
    classes,
    engine_for,
    head_output,
    network,
    own_loop,
)
from tests.predictors.test_interface import Stateful


class Ended(nn.Module):
    def __init__(self, ending):
        super().__init__()
        self.body, self.ending = network(), ending
        self.log_spread = nn.Parameter(torch.zeros(WIDTH, dtype=torch.float64))

    def forward(self, x, first=None, second=None):
        return self.ending(self.body(x), self.log_spread, first)


def ending_found(ending):
    net = sg.decouple(
        Ended(lambda z, *_: ending(z)), "body.0", example=torch.randn(6, 5).double(), loss=F.mse_loss
    )
    return net.predictors.cuts[0].predictor.sites[0].outputs[0].ending


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        (lambda z: (z.softmax(1) + 1e-9).log(), "log_softmax"),
        (lambda z: z[:, None].log_softmax(-1)[:, -1], "log_softmax"),
        (lambda z: z.exp() / z.exp().sum(1, keepdim=True), "softmax"),
        (lambda z: z.sigmoid()[:, 0], "sigmoid"),
        (lambda z: z.sigmoid().clamp(1e-6, 1 - 1e-6), "sigmoid"),
        (lambda z: z.softmax(1)[:, 1], "sigmoid"),
        (lambda z: z.sigmoid().log(), "log_sigmoid"),
        (lambda z: F.softplus(z) + 1e-3, "softplus"),
        (lambda z: z.tanh() + 5, None),
        (lambda z: z.tanh() + z, None),
        (lambda z: z, None),
    ],
)
def test_a_heads_output_has_the_range_of_the_models(ending, expected):
    assert ending_found(ending) == expected


def gaussian(output, labels):
    return (((output[0] - labels) / output[1].exp()).square() / 2 + output[1]).mean()


def test_heads_follow_a_parameter_that_the_model_returns(caplog):
    data, model = case("huber")[1], Ended(lambda z, log_spread, _: (z, log_spread))
    engine = engine_for(model, data, gaussian, cuts=["body.0"])
    engine.run(data)
    assert engine.model.log_spread.all() and not caplog.text
    assert_same(engine.model, own_loop(model, data, gaussian, ["body.0"]).model)


@pytest.mark.parametrize("method", [sg.methods.DNI(), sg.methods.Local(refresh=1), sg.methods.Corrected()])
@pytest.mark.parametrize("detached", [None, "by the model", "by the loss"])
def test_heads_get_the_scalar_that_the_model_computed_for_the_batch_before(method, detached):
    def ending(z, log_spread, _):
        spread = log_spread.sum()
        return z + 1 - spread, spread.detach() if detached == "by the model" else spread

    def loss(output, labels):
        return gaussian((output[0], output[1].detach() if detached == "by the loss" else output[1]), labels)

    data = case("huber")[1]
    engine = engine_for(Ended(ending), data, loss, method, cuts=["body.0"])
    engine.run(data[:2])
    computed = engine.predict(data[2][0])[1]
    assert abs(computed) > 0.01
    engine.run(data[2:3])
    x, y = data[3]
    head = next(each for each in engine.stages[0].parts[1].module.modules() if isinstance(each, Critic))
    activation = engine.model.body[0](x).detach().requires_grad_()
    rows = head_output(head, activation, normalizes=False)
    (expected,) = torch.autograd.grad(gaussian((rows, computed), y), activation)
    seen = injected(engine, "body.0")
    engine.run([(x, y)])
    torch.testing.assert_close(seen[0], expected)


@pytest.mark.parametrize(("sign", "kind"), [(1, Critic), (-1, MLP)])
def test_a_count_that_the_model_returns_is_not_taken_from_another_batch(sign, kind, caplog):
    """No head can run this loss. The default one stands in only where it points the same way."""

    def loss(output, labels):
        return (output[0] - sign * 3 * labels).square().sum() / output[1]

    data, model = case("huber")[1], Ended(lambda z, *_: (z, torch.ones_like(z).sum()))
    stage = engine_for(model, data, loss, cuts=["body.0"]).stages[0]
    assert stage.stand_in is None and type(stage.helpers["predictor"].module.members[0]) is kind
    assert "no head can make all that the loss reads" in caplog.text


def test_a_scalar_that_is_only_added_is_not_sent():
    def loss(output, labels):
        return F.mse_loss(output[0], labels) + 0.1 * output[1]

    data, model = case("huber")[1], Ended(lambda z, *_: (z, z.square().mean()))
    assert engine_for(model, data, loss, cuts=["body.0"]).stages[0].stand_in.scales == {}


class TwoFactors(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = network()
        self.trained, self.frozen = (nn.Parameter(torch.tensor(each).double()) for each in (2.0, 0.25))
        self.frozen.requires_grad_(False)

    def forward(self, x):
        return self.body(x), self.trained, self.frozen


def test_a_frozen_parameter_of_the_loss_keeps_its_place_among_the_heads_copies():
    def loss(output, labels):
        return F.mse_loss(output[0] * output[1] + output[2], labels)

    data, model = case("huber")[1], TwoFactors()
    engine = engine_for(model, data, loss, cuts=["body.0"])
    engine.run(data)
    assert_same(engine.model, own_loop(model, data, loss, ["body.0"]).model)


def test_such_a_scalar_gives_the_same_bits_with_graphs_on_threads_and_after_a_resume():
    data = case("huber")[1][:1] * 20
    model = Ended(lambda z, log_spread, _: (z, log_spread.sum().exp()))
    eager, first, resumed = (
        engine_for(model, data, gaussian, cuts=["body.0"], delay=2, executor=executor)
        for executor in (Serial(graphs=False), "threads", "serial")
    )
    eager.run(data)
    first.run(data[:-3])
    assert first.describe()["executor"]["graph_steps"]
    resumed.load_state_dict(first.state_dict())
    resumed.run(data[-3:])
    torch.testing.assert_close(resumed.model.state_dict(), eager.model.state_dict(), rtol=0, atol=0)


def injected(owner, cut):
    seen = []
    owner.injectors[cut].register_full_backward_pre_hook(
        lambda _, gradients: seen.append(gradients[0].clone())
    )
    return seen


def weighted(output, labels, weights):
    return (F.cross_entropy(output, labels, reduction="none") * weights).mean()


def test_of_two_equal_masks_the_loss_gets_the_one_that_the_model_returns():
    x, y, ones, half = torch.randn(4, 5).double(), classes(4), torch.ones(4), torch.tensor([0.0, 0, 1, 1])
    example = [((x, ones, ones.clone()), y)]
    model = Ended(lambda z, _, mask: (z, mask))
    engine = engine_for(model, example, lambda output, y: weighted(output[0], y, output[1]), cuts=["body.0"])
    seen = injected(engine, "body.0")
    engine.run([((x, half, ones), y)])
    assert seen[0].any(1).equal(half.bool())


def test_each_batch_in_flight_has_its_own_settings_of_the_loss():
    x, y, settings, total = torch.randn(4, 5).double(), classes(4), {}, 0
    net = sg.decouple(network(), "0", example=x, loss=lambda *pair: weighted(*pair, settings["mask"]))
    seen = injected(net, "0")
    for mask in ([1, 1, 0, 0], [0, 0, 1, 1]):
        settings["mask"] = torch.tensor(mask)
        with net.conditioned_on(y):
            total = total + weighted(net(x), y, settings["mask"])
    total.backward()
    assert sorted(each.any(1).tolist() for each in seen) == [[0, 0, 1, 1], [1, 1, 0, 0]]


def synthetic(net, x, y, loss, scale=1.0, half=False):
    seen = injected(net, "0")
    with torch.autocast("cpu", torch.float16, enabled=half), net.conditioned_on(y):
        value = loss(net(x), y)
    (value * scale).backward()
    return seen[0].float() / scale


def test_a_small_gradient_survives_float16_under_a_scale():
    def loss(output, labels):
        return 1e-7 * F.cross_entropy(output, labels, weight=torch.arange(1.0, 1 + WIDTH))

    x, y = torch.randn(64, 5), classes(64)
    net = sg.decouple(network().float(), "0", example=x, loss=loss)
    expected, found = synthetic(net, x, y, loss), synthetic(net, x, y, loss, 2.0**30, half=True)
    assert (found - expected).norm() < 0.05 * expected.norm()


def test_an_overflow_in_the_next_stage_does_not_reach_a_predictors_own_update():
    x, y = case("cross-entropy")[1][0]
    net = sg.decouple(network(), "0", example=x, loss=F.cross_entropy, predictor=Stateful)
    net.model[1].register_full_backward_pre_hook(lambda _, gradients: (gradients[0] * torch.inf,))
    synthetic(net, x, y, F.cross_entropy)
    (predictor,) = net.predictors.cuts[0].predictor.members
    assert predictor.weight.eq(1).all() and not predictor.mean.any()


@pytest.mark.parametrize("soft_first", [False, True])
def test_mixed_kinds_of_label_leave_the_head_as_it_is_across_a_save(soft_first):
    x, y = case("cross-entropy")[1][0]
    first, second = (y, F.one_hot(y, WIDTH).double())[:: -1 if soft_first else 1]
    net, resumed = (sg.decouple(network(), "0", example=x, loss=F.cross_entropy) for _ in range(2))
    before, later, after = (synthetic(net, x, each, F.cross_entropy) for each in (first, second, first))
    resumed.load_state_dict(net.state_dict())
    assert before.equal(after) and later.equal(synthetic(resumed, x, second, F.cross_entropy))


def test_the_sg_follows_the_divisor_of_a_models_own_loss():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=9, **sizes))
    ids = torch.randint(9, (2, 5))
    net = sg.decouple(model, "model.layers.0", example=ids, loss=lambda output, _: output.loss)
    seen = injected(net, "model.layers.0")
    for count in (32, None, 16):
        net(ids, labels=ids, num_items_in_batch=count).loss.backward()
    assert seen[1].any()
    torch.testing.assert_close([4 * seen[0], 2 * seen[2]], [seen[1]] * 2)

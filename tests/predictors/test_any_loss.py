"""Heads under the user's own loss: against the rule written out, and the engine against `decouple`."""

import copy
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import grad

import sg
from sg import methods
from sg.predictors import Critic
from sg.trees import call_with

RATE, WIDTH = 0.05, 4
SGD = partial(torch.optim.SGD, lr=RATE)


def classes(size):
    return torch.randint(WIDTH, (size,))


def focal(output, labels):
    each = F.cross_entropy(output, labels, reduction="none")
    return ((1 - (-each).exp()) ** 2 * each).mean()


def contrastive(output, labels):
    first, second = F.normalize(output, dim=1).chunk(2)
    return F.cross_entropy(first @ second.T, torch.arange(len(first)))


def policy(output, labels):
    return -(labels[1] * output.log_softmax(1).gather(1, labels[0][:, None])[:, 0]).mean()


def ctc(output, labels):
    """PyTorch has no second derivative of it."""
    return F.ctc_loss(output.log_softmax(1)[:, None], labels[None, :1] % 3 + 1, [len(output)], [1])


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_scale = nn.Parameter(torch.tensor(0.5, dtype=torch.float64))

    def forward(self, output, labels):
        return F.cross_entropy(output * self.log_scale.exp(), labels)


class WarmingUp(nn.Module):
    """Counts its calls, and keeps a running centre of the outputs."""

    def __init__(self):
        super().__init__()
        self.calls = 0
        self.register_buffer("centre", torch.zeros(WIDTH, dtype=torch.float64))

    def forward(self, output, labels):
        self.calls += 1
        loss = min(self.calls / 4, 1) * F.cross_entropy(output - self.centre, labels)
        self.centre.lerp_(output.detach().mean(0), 0.5)
        return loss


LOSSES = {
    "cross-entropy": (F.cross_entropy, classes),
    "sum": (partial(F.cross_entropy, reduction="sum"), classes),
    "negated": (lambda output, labels: -0.5 * F.cross_entropy(output, labels), classes),
    "masked": (lambda output, labels: F.cross_entropy(output[::2], labels[::2]), classes),
    "ignored": (F.cross_entropy, lambda size: classes(size).index_fill(0, torch.tensor(1), -100)),
    "focal": (focal, classes),
    "soft": (F.cross_entropy, lambda size: torch.randn(size, WIDTH).double().softmax(1)),
    "huber": (F.huber_loss, lambda size: torch.randn(size, WIDTH).double()),
    "no labels": (contrastive, lambda size: None),
    "tuple": (policy, lambda size: (classes(size), torch.randn(size).double())),
    "ctc": (ctc, classes),
    "parameter": (Tempered(), classes),
    "state": (WarmingUp(), classes),
}


def network(*ending):
    torch.manual_seed(0)
    hidden = [nn.Sequential(nn.Linear(width, 6), nn.Tanh()) for width in (5, 6)]
    return nn.Sequential(*hidden, nn.Sequential(nn.Linear(6, WIDTH), *ending)).double()


def case(name):
    loss, labels = LOSSES[name]
    torch.manual_seed(1)
    return copy.deepcopy(loss), [(torch.randn(size, 5).double(), labels(size)) for size in (8, 6, 4, 8, 10)]


def engine_for(model, data, loss, method=None, cuts=("0", "1"), **options):
    options = {"optimizer": SGD, "delay": 0, "executor": "serial", **options}
    return sg.Engine(
        copy.deepcopy(model), list(cuts), example=data[0], loss=copy.deepcopy(loss), method=method, **options
    )


def own_loop(model, data, loss, cuts=("0", "1"), factor=1.0, **options):
    loss = copy.deepcopy(loss)
    net = sg.decouple(copy.deepcopy(model), list(cuts), example=data[0][0], loss=loss, **options)
    own = list(loss.parameters()) if isinstance(loss, nn.Module) else []
    optimizer = torch.optim.SGD([*net.parameters(), *own], lr=RATE / abs(factor))
    for inputs, labels in data:
        optimizer.zero_grad()
        with net.conditioned_on(labels):
            (factor * loss(call_with(net, inputs), labels)).backward()
        optimizer.step()
    return net


def assert_same(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=1e-6, atol=1e-8)


def head_output(head, activation, normalizes=True):
    rows = F.layer_norm(activation, activation.shape[-1:]) if normalizes else activation
    return head.direct(rows) + head.deep(rows)


def size_penalty(name, output, error):
    """Under the losses with no plain labels, all of which ignore a row's offset or length."""
    if name not in ("no labels", "tuple"):
        return 0
    return error.detach().norm() / len(output) ** 0.5 * output.square().mean(1).sum()


def descend(modules, gradients):
    with torch.no_grad():
        for parameter, gradient in zip(modules.parameters(), gradients, strict=True):
            parameter -= RATE * gradient


@pytest.mark.parametrize("name", LOSSES)
def test_local_heads_descend_the_users_loss(name):
    (loss, data), model = case(name), network()
    engine = engine_for(model, data, loss, methods.Local(refresh=1))
    heads = [copy.deepcopy(stage.helpers["heads"].module[0]) for stage in engine.stages[:2]]
    last = nn.ModuleList([model[2], *[loss] * isinstance(loss, nn.Module)])
    for x, y in data:
        for layer, head in zip(model, heads, strict=False):
            x, both = layer(x), nn.ModuleList([layer, head])
            output = head_output(head, x, name not in ("soft", "huber"))
            value = copy.deepcopy(loss)(output, y)
            value = value + size_penalty(name, output, *grad(value, output, retain_graph=True))
            descend(both, grad(value, list(both.parameters())))
            x = x.detach()
        descend(last, grad(loss(model[2](x), y), list(last.parameters())))
    engine.run(data)
    assert_same(engine.model, model)


@pytest.mark.parametrize(
    "name", ["cross-entropy", "sum", "negated", "masked", "no labels", "tuple", "parameter"]
)
def test_the_critic_follows_its_rule(name):
    (loss, data), model = case(name), network()
    engine = engine_for(model, data, loss, cuts=["1"])
    head = copy.deepcopy(engine.stages[0].helpers["predictor"].module.members[0])
    last = nn.ModuleList([model[2], *[loss] * isinstance(loss, nn.Module)])
    for x, y in data:
        hidden = model[:2](x)
        leaf = hidden.detach().requires_grad_()
        output = head_output(head, leaf)
        value = loss(output, y)
        # A loss with parameters is differentiated once.
        (error,) = grad(value, output, retain_graph=True, create_graph=name != "parameter")
        (synthetic,) = grad(output, leaf, error, create_graph=True)
        target, *update = grad(loss(model[2](leaf), y), [leaf, *last.parameters()])
        counted = error.any(1)
        plain = (
            output.softmax(1) - F.one_hot(y, WIDTH) if torch.is_tensor(y) else torch.full_like(output, 0.5)
        )
        unit = (error.norm() / plain[counted].norm()).detach()
        distance = ((synthetic - target).square() * leaf.detach().square().mean(1, keepdim=True)).sum() / unit
        descend(head, grad(distance + value + size_penalty(name, output, error), list(head.parameters())))
        descend(model[:2], grad(hidden, list(model[:2].parameters()), synthetic.detach()))
        descend(last, update)
    engine.run(data)
    assert_same(engine.model, model)


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize(
    "predictor", ["auto", partial(sg.predictors.MLP, conditioned=False)], ids=["auto", "mlp"]
)
def test_the_engine_equals_decouple_at_any_factor(name, predictor):
    loss, data = case(name)
    engine = engine_for(network(), data, loss, methods.DNI(predictor))
    engine.run(data)
    assert not engine.model[0][0].weight.equal(network()[0][0].weight)
    assert_same(engine.model, own_loop(network(), data, loss, factor=64.0, predictor=predictor).model)


@pytest.mark.parametrize("name", ["parameter", "state"])
def test_threads_and_a_restart_change_nothing(name):
    loss, data = case(name)
    serial, threads = (
        engine_for(network(), data, loss, delay=1, executor=each) for each in ("serial", "threads")
    )
    serial.run(data * 3)
    threads.run(data)
    resumed = engine_for(network(), data, threads.stages[-1].loss, delay=1, executor="threads")
    resumed.load_state_dict(threads.state_dict())
    resumed.run(data * 2)
    assert_same(serial.model, resumed.model)
    assert getattr(serial.stages[-1].loss, "calls", 15) == 15


def test_a_loss_that_draws_gets_the_loops_numbers_and_factor():
    def dropping(output, labels):
        return F.cross_entropy(F.dropout(output, 0.5), labels)

    _, data = case("cross-entropy")
    results = []
    for factor in (1.0, 8.0):
        results.append(own_loop(network(), data, dropping, factor=factor).model)
    assert_same(*results)


@pytest.mark.parametrize("method", [methods.DNI, methods.Local])
@pytest.mark.parametrize("loss", [None, F.cross_entropy])
def test_ignored_labels_count_as_absent_even_a_whole_batch(method, loss):
    _, data = case("cross-entropy")
    padded = [(torch.cat([x, x + 1]), F.pad(y, (0, len(y)), value=-100)) for x, y in data]
    padded.insert(2, (data[0][0], torch.full_like(data[0][1], -100)))
    plain, ours = (engine_for(network(), each, loss, method()) for each in (data, padded))
    plain.run(data), ours.run(padded)
    assert_same(plain.model, ours.model)


@pytest.mark.parametrize(
    ("ending", "loss", "labels"),
    [
        (nn.LogSoftmax(1), F.nll_loss, classes),
        (nn.Softmax(1), lambda output, labels: F.nll_loss(output.log(), labels), classes),
        (nn.Sigmoid(), F.binary_cross_entropy, lambda size: torch.rand(size, WIDTH).double()),
    ],
)
def test_a_head_ends_as_the_model_does(ending, loss, labels):
    data = [(torch.randn(6, 5).double(), labels(6)) for _ in range(3)]
    inside = engine_for(network(ending), data, loss, methods.Local())
    outside = engine_for(network(), data, lambda output, y: loss(ending(output), y), methods.Local())
    inside.run(data), outside.run(data)
    assert_same(inside.model, outside.model)


class Tokens(nn.Module):
    """A language model that returns its loss too, or a classifier that pools over a mask."""

    def __init__(self, vocabulary=9, pools=False):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.mix = nn.Embedding(vocabulary, 6), nn.Linear(6, 6)
        self.norm, self.readout, self.pools = nn.LayerNorm(6), nn.Linear(6, vocabulary), pools
        self.double()

    def forward(self, tokens, labels=None):
        hidden = self.norm(self.mix(self.embed(tokens)).tanh())
        if self.pools:
            real = (tokens != 0).unsqueeze(-1)
            return self.readout((hidden * real).sum(1) / real.sum(1))
        logits = self.readout(hidden)
        if labels is None:
            return logits
        return {"loss": F.cross_entropy(logits[:, :-1].mT, labels[:, 1:]), "logits": logits}


def per_token(output, labels):
    return F.cross_entropy(output.mT, labels)


def test_a_models_own_loss_trains_the_heads_as_the_same_loss_outside():
    texts = [torch.randint(9, shape) for shape in [(3, 5), (2, 7), (4, 4)]]
    inside = [({"tokens": each, "labels": each}, None) for each in texts]
    outside = [(each, F.pad(each[:, 1:], (0, 1), value=-100)) for each in texts]
    expected = engine_for(Tokens(), outside, lambda *pair: 3 * per_token(*pair), cuts=["embed"])
    ours = engine_for(Tokens(), inside, lambda output, _: 3 * output["loss"], cuts=["embed"])
    expected.run(outside), ours.run(inside)
    assert_same(ours.model, expected.model)
    assert_same(own_loop(Tokens(), inside, ours.stages[-1].loss, ["embed"]).model, expected.model)


@pytest.mark.parametrize(
    "predictor", ["auto", partial(Critic, blocks=1), "linear"], ids=["auto", "blocks", "linear"]
)
@pytest.mark.parametrize("loss", [None, F.cross_entropy])
def test_padding_changes_nothing(predictor, loss):
    data = [(torch.randint(1, 9, (3, 4)), torch.randint(9, (3,))) for _ in range(3)]
    data[0][0][0, 2:] = 0
    padded = [(F.pad(tokens, (0, 9)), labels) for tokens, labels in data]
    engines = [
        engine_for(Tokens(pools=True), data, loss, methods.DNI(predictor), ["embed"]) for _ in range(2)
    ]
    engines[0].run(data), engines[1].run(padded)
    assert_same(engines[0].model, engines[1].model)


@pytest.mark.parametrize("loss", [None, per_token])
def test_a_large_vocabulary_shares_the_readout(loss):
    data = [(torch.randint(50_000, (2, 3)), torch.randint(50_000, (2, 3))) for _ in range(3)]
    model, seen = Tokens(50_000), []
    engine = engine_for(model, data, loss, cuts=["embed"])
    assert engine.describe()["helper_parameters"] < 3000
    engine.injectors["embed"].register_full_backward_pre_hook(lambda _, gradients: seen.extend(gradients))
    for x, y in data:
        head = copy.deepcopy(engine.stages[0].helpers["predictor"].module.members[0])
        leaf = engine.model.embed(x).detach().requires_grad_()
        logits = head.final_norm(head_output(head, leaf)) @ engine.model.readout.weight.T
        (expected,) = grad(per_token(logits, y), leaf)
        engine.run([(x, y)])
        torch.testing.assert_close(seen[-1], expected)
    assert_same(engine.model, own_loop(model, data, per_token, ["embed"]).model)


def test_a_prediction_keeps_no_logits():
    tokens, saved = torch.randint(50_000, (2, 3)), []
    engine = engine_for(Tokens(50_000), [(tokens, tokens)], per_token, cuts=["embed"])
    activations = [engine.model.embed(tokens).detach()]
    with torch.autograd.graph.saved_tensors_hooks(
        lambda each: saved.append(Saved(each)) or saved[-1], lambda each: each.tensor
    ):
        prediction = engine.workers[0].predict(0, activations, tokens, inputs={})
    alive = [weakref.ref(each) for each in saved]
    saved.clear()
    sizes = [each().tensor.numel() for each in alive if each() is not None]
    assert prediction.gradients[0].any() and sizes and max(sizes) < 50_000


class Saved:
    def __init__(self, tensor):
        self.tensor = tensor.detach()


def test_a_block_on_tokens_sees_no_later_one():
    tokens = torch.randint(9, (2, 5))
    engine = engine_for(Tokens(), [(tokens, tokens)], per_token, methods.Local(blocks=2), ["embed"])
    labels = tokens.masked_fill(torch.arange(5) != 2, -100)
    (gradient,) = engine.workers[0].estimate([engine.model.embed(tokens)], labels, {})
    assert gradient.any(-1).equal((torch.arange(5) <= 2).expand(2, 5))


class Timed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Conv2d(1, 3, 3, 2, 1), nn.ConvTranspose2d(3, 2, 2, 2)
        self.double()

    def forward(self, image, time):
        return self.last(self.first(image).tanh()) * time.view(-1, 1, 1, 1)


@pytest.mark.parametrize("options", [{}, {"blocks": 1, "side_inputs": ["time"]}])
def test_labels_for_each_pixel_at_any_size(options):
    data = [
        (
            (torch.randn(rows, 1, 4, side).double(), torch.rand(rows).double()),
            torch.randint(2, (rows, 4, side)),
        )
        for rows, side in [(3, 4), (2, 8), (1, 6)]
    ]
    model, critic = Timed(), partial(Critic, **options)
    engine = engine_for(model, data, F.cross_entropy, methods.DNI(critic), ["first"])
    (image, time), labels = data[0]
    estimate = partial(engine.workers[0].estimate, [model.first(image).detach()], labels)
    assert estimate({"time": time})[0].equal(estimate({"time": time + 1})[0]) == (not options)
    engine.run(data)
    assert_same(engine.model, own_loop(model, data, F.cross_entropy, ["first"], predictor=critic).model)


class TwoViews(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = network()

    def forward(self, first, second):
        return self.encoder(torch.cat([first, second])).chunk(2)


def test_two_views_from_one_pass_share_a_head():
    loss, data = case("no labels")
    views = [(x.chunk(2), None) for x, _ in data]
    ours = engine_for(
        TwoViews(), views, lambda output, _: loss(torch.cat(output), None), methods.Local(), ["encoder.0"]
    )
    whole = engine_for(network(), data, loss, methods.Local(), ["0"])
    ours.stages[0].helpers["heads"].module.load_state_dict(
        whole.stages[0].helpers["heads"].module.state_dict()
    )
    ours.run(views), whole.run(data)
    assert_same(ours.model.encoder, whole.model)


def test_a_loss_that_sets_the_outputs_size_gets_no_penalty_on_it():
    data = [(torch.randn(6, 5).double(), 9 + torch.randn(6, WIDTH).double()) for _ in range(3)]
    in_tuples = [(x, (y,)) for x, y in data]
    engine = engine_for(network(), in_tuples, lambda output, y: F.l1_loss(output, *y), methods.Local(), ["1"])
    model, head = network(), copy.deepcopy(engine.stages[0].helpers["heads"].module[0])
    both = nn.ModuleList([model[:2], head])
    for x, y in data:
        descend(both, grad(F.l1_loss(head_output(head, model[:2](x)), y), list(both.parameters())))
    engine.run(in_tuples)
    assert_same(engine.model[:2], model[:2])


def test_a_head_on_a_coarse_map_gives_each_pixel_its_own_output():
    inputs, labels = (torch.randn(3, 1, 4, 6).double(), torch.rand(3).double()), torch.randint(2, (3, 4, 6))
    engine = engine_for(Timed(), [(inputs, labels)], F.cross_entropy, cuts=["first"])
    head = engine.stages[0].helpers["predictor"].module.members[0]
    leaf = engine.model.first(inputs[0]).detach().requires_grad_()
    maps = F.layer_norm(leaf, leaf.shape[1:])
    logits = F.pixel_shuffle(head.direct(maps) + head.deep(maps), 2)
    (expected,) = grad(F.cross_entropy(logits, labels), leaf)
    torch.testing.assert_close(engine.workers[0].estimate([leaf.detach()], labels, {})[0], expected)

"""Each method against its rule, written out with plain SGD and no engine."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import grad

from sg import methods
from sg.stages.schedule import PlanContext
from tests.networks import CLASSES, assert_same_weights, batches, engine_for, network

RATE, STAGES, SIZE = 0.05, 4, 8
DATA = batches(9, SIZE)
DELAYS_AND_FACTORS = pytest.mark.parametrize(("delay", "factor"), [(0, 1.0), (1, 1.0), (1, 0.4)])


class Tiny(nn.Module):
    """A predictor with a hidden layer, so that its gradient depends on which weights made the guess."""

    def __init__(self, site):
        super().__init__()
        width = site.features
        self.layers = nn.Sequential(nn.Linear(width + CLASSES, 7), nn.Tanh(), nn.Linear(7, width))

    def forward(self, activation, labels):
        return self.layers(torch.cat([activation, F.one_hot(labels, CLASSES).to(activation)], 1))


def start(method, helper=None, **options):
    """The trained engine, and copies of the model and of each stage's helper from before training."""
    model = network(STAGES)
    engine = engine_for(model, DATA, method, optimizer=partial(torch.optim.SGD, lr=RATE), **options)
    helpers = [copy.deepcopy(helper(stage.helpers)) for stage in engine.stages[:-1]] if helper else []
    return engine, model, helpers


def predictor(helpers):
    return helpers["predictor"].module.members[0]


def slopes(output, module, seed=None):
    return grad(output, list(module.parameters()), seed, retain_graph=True, allow_unused=True)


def descend(module, gradients, factor=1.0):
    with torch.no_grad():
        for parameter, gradient in zip(module.parameters(), gradients, strict=True):
            if gradient is not None:
                parameter -= factor * RATE * gradient


def run_apart(model, x):
    """Each layer on a detached copy of the output before it."""
    inputs, outputs = [], []
    for layer in model:
        inputs.append(x.detach().requires_grad_())
        x = layer(inputs[-1])
        outputs.append(x)
    return inputs, outputs


def squared_error(guess, target):
    return (guess - target * SIZE).square().sum() / SIZE


def check(engine, model, helpers=(), helper=predictor):
    engine.run(DATA)
    assert_same_weights(engine.model, model)
    assert not torch.equal(model[-1].weight, network(STAGES)[-1].weight)
    for stage, expected in zip(engine.stages, helpers, strict=False):
        assert_same_weights(helper(stage.helpers), expected)


@pytest.mark.parametrize("method", [methods.Backprop(), methods.DNI(Tiny, backprop_mix=1.0)])
def test_backprop(method):
    engine, model, _ = start(method)
    for x, y in DATA:
        descend(model, slopes(F.cross_entropy(model(x), y), model))
    check(engine, model)


def test_frozen():
    engine, model, _ = start(methods.Frozen())
    for x, y in DATA:
        descend(model[-1], slopes(F.cross_entropy(model(x), y), model[-1]))
    check(engine, model)


def dni_reference(model, predictors, delay=0, mix=lambda step: 0.0, alpha=0.0):
    lessons = []
    for step, (x, y) in enumerate(DATA):
        inputs, outputs = run_apart(model, x)
        loss = F.cross_entropy(outputs[-1], y)
        updates, lesson = {STAGES - 1: slopes(loss, model[-1])}, {}
        (target,) = grad(loss, inputs[-1])
        for k in reversed(range(STAGES - 1)):
            seen = outputs[k].detach().requires_grad_()
            guess = predictors[k](seen, y)
            error = squared_error(guess, target)
            lesson[k] = slopes(error, predictors[k])
            signal = (
                mix(step) * target + (1 - mix(step)) * guess.detach() / SIZE + alpha * grad(error, seen)[0]
            )
            updates[k] = slopes(outputs[k], model[k], signal)
            (target,) = grad(outputs[k], inputs[k], signal)
        for k, update in updates.items():
            descend(model[k], update)
        lessons.append(lesson)
        if step >= delay:
            for k, update in lessons[step - delay].items():
                descend(predictors[k], update)


@pytest.mark.parametrize("delay", [0, 1, 4])
def test_dni(delay):
    engine, model, predictors = start(methods.DNI(Tiny), predictor, delay=delay)
    dni_reference(model, predictors, delay)
    check(engine, model, predictors)


def test_bp_lambda():
    engine, model, predictors = start(methods.DNI(Tiny, backprop_mix=0.3), predictor)
    dni_reference(model, predictors, mix=lambda step: 0.3)
    check(engine, model, predictors)


def test_warm_up_hands_over():
    engine, model, predictors = start(methods.DNI(Tiny, warmup_steps=2, handover_steps=3), predictor, delay=0)
    dni_reference(model, predictors, mix=[1, 1, 0.75, 0.5, 0.25, 0, 0, 0, 0].__getitem__)
    check(engine, model, predictors)


def test_sg_prop():
    engine, model, predictors = start(methods.SGProp(Tiny, alpha=0.2), predictor)
    dni_reference(model, predictors, alpha=0.2)
    check(engine, model, predictors)


def fit(predictor, activation, y, target, factor):
    """One step, with a fresh forward pass."""
    descend(predictor, slopes(squared_error(predictor(activation, y), target), predictor), factor)


class Delay:
    """Runs a piece of work at once, or at the end of the step that comes `steps` later."""

    def __init__(self, steps):
        self.steps, self.waiting = steps, [[] for _ in range(steps + 1)]

    def run(self, function, *args):
        if self.steps:
            self.waiting[-1].append((function, args))
        else:
            function(*args)

    def end_step(self):
        for function, args in self.waiting.pop(0):
            function(*args)
        self.waiting.append([])


@DELAYS_AND_FACTORS
def test_sparse_updates(delay, factor):
    method = methods.Sparse(Tiny, p=0.6, predictor_lr_factor=factor)
    engine, model, predictors = start(method, predictor, delay=delay)
    late = Delay(delay)
    for step, (x, y) in enumerate(DATA):
        inputs, outputs = run_apart(model, x)
        for k in method.updating(PlanContext(STAGES, 0, step)):
            last = k == STAGES - 1
            output = F.cross_entropy(outputs[k], y) if last else outputs[k]
            signal = None if last else predictors[k](outputs[k], y).detach() / SIZE
            update, (target,) = slopes(output, model[k], signal), grad(output, inputs[k], signal)
            descend(model[k], update)
            if k:
                late.run(fit, predictors[k - 1], inputs[k].detach(), y, target, factor)
        late.end_step()
    check(engine, model, predictors)


def test_sparse_updates_come_at_rate_p_in_any_order():
    turns = [methods.Sparse(p=0.3).updating(PlanContext(3, 0, step)) for step in range(3000)]
    assert sum(map(len, turns)) / 9000 == pytest.approx(0.3, abs=0.02)
    assert len({tuple(turn) for turn in turns if len(turn) == 3}) == 6


@DELAYS_AND_FACTORS
def test_complete_unlock(delay, factor):
    method = methods.Unlocked(Tiny, p=0.8, input_hidden=5, predictor_lr_factor=factor)
    engine, model, predictors = start(method, predictor, delay=delay)
    imitators = {k: copy.deepcopy(engine.stages[k].helpers["input model"].module) for k in range(1, STAGES)}
    late = Delay(delay)

    def imitate(imitator, x, output):
        descend(imitator, slopes((imitator(x) - output).square().mean(), imitator), factor)

    for step, (x, y) in enumerate(DATA):
        for k in method.updating(PlanContext(STAGES, 0, step)):
            last = k == STAGES - 1
            value = (imitators[k](x) if k else x).detach().requires_grad_()
            output = F.cross_entropy(model[k](value), y) if last else model[k](value)
            signal = None if last else predictors[k](output, y).detach() / SIZE
            update, (target,) = slopes(output, model[k], signal), grad(output, value, signal)
            descend(model[k], update)
            if not last:
                late.run(imitate, imitators[k + 1], x, output.detach())
            if k:
                late.run(fit, predictors[k - 1], value.detach(), y, target, factor)
        late.end_step()
    check(engine, model, predictors)
    for k, expected in imitators.items():
        assert_same_weights(engine.stages[k].helpers["input model"].module, expected)


def head_losses(head, activation, y):
    features = F.layer_norm(activation, activation.shape[1:])
    logits = head.direct(features) + (head.deep(features) if head.deep else 0)
    return F.cross_entropy(logits, y, reduction="none")


@pytest.mark.parametrize(
    ("method", "delay", "value_weight", "gradient_weight", "factor"),
    [
        (methods.Sobolev(0.0, hidden=0), 0, 1.0, 0.0, 1.0),
        (methods.Sobolev(0.5, hidden=0), 0, 1.0, 0.5, 1.0),
        (methods.Sobolev(), 1, 1.0, 1.0, 1.0),
        (methods.Sobolev(0.5, value_weight=0.7, predictor_lr_factor=0.4), 1, 0.7, 0.5, 0.4),
    ],
)
def test_critic_and_sobolev_training(method, delay, value_weight, gradient_weight, factor):
    engine, model, critics = start(method, predictor, delay=delay)
    late = Delay(delay)
    for x, y in DATA:
        inputs, outputs = run_apart(model, x)
        values = [head_losses(critic, output, y) for critic, output in zip(critics, outputs, strict=False)]
        values.append(F.cross_entropy(outputs[-1], y, reduction="none"))
        updates = [slopes(value.mean(), layer) for layer, value in zip(model, values, strict=True)]
        lessons = []
        for k, critic in enumerate(critics):
            (ours,) = grad(values[k].sum(), outputs[k], create_graph=True)
            (theirs,) = grad(values[k + 1].sum(), inputs[k + 1], retain_graph=True)
            error = value_weight * (values[k] - values[k + 1].detach()).abs()
            error = error + gradient_weight * (ours - theirs).abs().sum(1)
            lessons.append(slopes(error.mean(), critic))
        for layer, update in zip(model, updates, strict=True):
            descend(layer, update)
        for critic, lesson in zip(critics, lessons, strict=True):
            late.run(descend, critic, lesson, factor)
        late.end_step()
    check(engine, model, critics)


def head(helpers):
    return helpers["heads"].module[0]


def test_local_heads():
    engine, model, heads = start(methods.Local(hidden=0), head)
    for x, y in DATA:
        _, outputs = run_apart(model, x)
        descend(model[-1], slopes(F.cross_entropy(outputs[-1], y), model[-1]))
        for k, each in enumerate(heads):
            both = nn.ModuleList([model[k], each])
            descend(both, slopes(head_losses(each, outputs[k], y).mean(), both))
    check(engine, model, heads, head)


def test_local_heads_share_a_read_only_output_layer():
    engine, model, heads = start(methods.Local(hidden=0, share_readout=True, refresh=3), head, delay=0)
    readout = model[-1].weight.detach().clone()
    for step, (x, y) in enumerate(DATA):
        _, outputs = run_apart(model, x)
        descend(model[-1], slopes(F.cross_entropy(outputs[-1], y), model[-1]))
        for k, each in enumerate(heads):
            features = each.final_norm(each.direct(F.layer_norm(outputs[k], outputs[k].shape[1:])))
            both = nn.ModuleList([model[k], each])
            descend(both, slopes(F.cross_entropy(features @ readout.T, y), both))
        if step % 3 == 2:
            readout = model[-1].weight.detach().clone()
    check(engine, model)


@pytest.mark.parametrize("delay", [0, 1, 2])
def test_delayed_gradients_use_the_old_weights(delay):
    engine, model, _ = start(methods.Delayed(), delay=delay)
    history = []
    for step, (x, y) in enumerate(DATA):
        loss = F.cross_entropy(model(x), y)
        history.append([slopes(loss, layer) for layer in model])
        for k, layer in enumerate(model):
            if (old := step - (STAGES - 1 - k) * delay) >= 0:
                descend(layer, history[old][k])
    check(engine, model)


def test_features_replay_recomputes_with_the_current_weights():
    engine, model, _ = start(methods.Delayed(recompute=True), delay=1)
    stored, sent = [], {}
    for step, (x, y) in enumerate(DATA):
        inputs, outputs = run_apart(model, x)
        stored.append(inputs)
        loss = F.cross_entropy(outputs[-1], y)
        (sent[STAGES - 2, step],) = grad(loss, inputs[-1], retain_graph=True)
        descend(model[-1], slopes(loss, model[-1]))
        for k in range(STAGES - 1):
            if (old := step - (STAGES - 1 - k)) >= 0:
                twin = copy.deepcopy(model[k])
                output = twin(stored[old][k])
                descend(model[k], slopes(output, twin, sent[k, old]))
                (sent[k - 1, old],) = grad(output, stored[old][k], sent[k, old])
    check(engine, model)


def test_direct_feedback_alignment():
    engine, model, matrices = start(methods.DFA(), lambda helpers: helpers["feedback"].module[0].matrix)
    for x, y in DATA:
        _, outputs = run_apart(model, x)
        error = (outputs[-1].softmax(1) - F.one_hot(y, CLASSES)).detach() / SIZE
        signals = [error @ matrix for matrix in matrices] + [error]
        for layer, output, signal in zip(model, outputs, signals, strict=True):
            descend(layer, slopes(output, layer, signal))
    check(engine, model)


def test_a_stage_replays_its_least_used_input_while_the_one_before_is_busy():
    order = ["11", "11", "01", "10", "10", "01", "01", "01", "11"]
    model = network(2)
    sgd = partial(torch.optim.SGD, lr=RATE)
    engine = engine_for(model, DATA, methods.Local(hidden=0, buffer=3), optimizer=sgd, free_running=order)
    local = copy.deepcopy(head(engine.stages[0].helpers))
    sent, replayed = {}, iter([0, 1, 1, 4, 3, 4, 8])
    for step, ((x, y), word) in enumerate(zip(DATA, order, strict=True)):
        if word[0] == "1":
            sent[step], both = model[0](x), nn.ModuleList([model[0], local])
            descend(both, slopes(head_losses(local, sent[step], y).mean(), both))
        if word[1] == "1":
            old = next(replayed)
            descend(model[1], slopes(F.cross_entropy(model[1](sent[old].detach()), DATA[old][1]), model[1]))
    engine.run(DATA)
    assert_same_weights(engine.model, model)

"""`DNI()` with its default critic and delay, against the rule written out on bare tensors."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import grad

from sg import methods
from sg.predictors import Critic
from tests.networks import assert_same_weights, engine_for

SIZE, CLASSES, HIDDEN = 6, 4, 128
SGD, ADAM = partial(torch.optim.SGD, lr=0.05), partial(torch.optim.Adam, lr=1e-3)


def task(kind):
    """Three stages and their batches. A cut holds a vector for each sample or token, or a map."""
    if kind == "maps":
        hidden = [nn.Conv2d(2, 2, 3, padding=1) for _ in range(2)]
        last, inputs, labels = nn.Sequential(nn.Flatten(), nn.Linear(128, CLASSES)), (2, 8, 8), ()
    else:
        hidden, last = [nn.Linear(5, 5) for _ in range(2)], nn.Linear(5, CLASSES)
        inputs, labels = ((3, 5), (3,)) if kind == "tokens" else ((5,), ())
    model = nn.Sequential(*(nn.Sequential(layer, nn.Tanh()) for layer in hidden), last).double()
    data = [(torch.randn(SIZE, *inputs).double(), torch.randint(CLASSES, (SIZE, *labels))) for _ in range(6)]
    return model, data


def critic_losses(weights, activation, y):
    """For each label: a linear head plus one with a hidden layer, on the normalised features."""
    direct, direct_bias, first, first_bias, second, second_bias = weights
    assert len(first) == HIDDEN
    rows = (F.avg_pool2d(activation, 2) if activation.ndim == 4 else activation).reshape(y.numel(), -1)
    rows = (rows - rows.mean(1, keepdim=True)) / (rows.var(1, correction=0, keepdim=True) + 1e-5).sqrt()
    logits = rows @ direct.T + direct_bias + (rows @ first.T + first_bias).relu() @ second.T + second_bias
    return F.cross_entropy(logits, y.flatten(), reduction="none")


def step(optimizer, gradients, factor=1.0):
    (group,) = optimizer.param_groups
    group["lr"] = optimizer.defaults["lr"] * factor
    for parameter, gradient in zip(group["params"], gradients, strict=True):
        parameter.grad = gradient
    optimizer.step()


def reference(model, critics, data, make_optimizer, label_weight, factor, rate_at):
    layer_optimizers = [make_optimizer(layer.parameters()) for layer in model]
    critic_optimizers = [make_optimizer(weights) for weights in critics]
    earlier_lessons = {}
    for t, (x, y) in enumerate(data):
        count, inputs, outputs = y.numel(), [], []
        for layer in model:
            inputs.append(x.detach().requires_grad_())
            outputs.append(x := layer(inputs[-1]))
        loss = F.cross_entropy(x.reshape(count, CLASSES), y.flatten())
        target, *update = grad(loss, [inputs[-1], *model[-1].parameters()])
        step(layer_optimizers[-1], update, rate_at(t))
        lessons = {}
        for k in (1, 0):
            h = outputs[k].detach().requires_grad_()
            losses = critic_losses(critics[k], h, y)
            (guess,) = grad(losses.sum(), h, create_graph=True)
            # Per label: the squared distance, weighted by the activation's mean square.
            distance = (guess - count * target).reshape(count, -1).square().sum(1)
            weight = h.detach().reshape(count, -1).square().mean(1)
            lessons[k] = grad((weight * distance + label_weight * losses).mean(), critics[k])
            target, *update = grad(outputs[k], [inputs[k], *model[k].parameters()], guess.detach() / count)
            step(layer_optimizers[k], update, rate_at(t))
        for k, lesson in earlier_lessons.items():
            # A late lesson keeps the rate of its own batch.
            step(critic_optimizers[k], lesson, factor * rate_at(t - 1))
        earlier_lessons = lessons


def check(kind, method, make_optimizer, options, label_weight=1.0, factor=1.0):
    model, data = task(kind)
    engine = engine_for(model, data, method, **options)
    theirs = [list(stage.helpers["predictor"].module.parameters()) for stage in engine.stages[:-1]]
    critics, rate_at = copy.deepcopy(theirs), options.get("lr_schedule", lambda t: 1.0)
    engine.run(data)
    reference(model, critics, data, make_optimizer, label_weight, factor, rate_at)
    assert_same_weights(engine.model, model)
    torch.testing.assert_close(theirs, critics, rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("kind", ["vectors", "tokens", "maps"])
def test_the_default_objective(kind):
    check(kind, methods.DNI(), SGD, {"optimizer": SGD})


def test_an_engine_with_no_options_takes_it_with_adam():
    check("vectors", None, ADAM, {})


@pytest.mark.parametrize("label_weight", [0.0, 0.3])
def test_the_label_weight(label_weight):
    method = methods.DNI(partial(Critic, label_weight=label_weight))
    check("vectors", method, SGD, {"optimizer": SGD}, label_weight)


@pytest.mark.parametrize("factor", [0.0, 3.0])
@pytest.mark.parametrize("optimizer", [SGD, ADAM], ids=["sgd", "adam"])
def test_the_predictors_rate_is_a_multiple_of_the_scheduled_one(optimizer, factor):
    options = {"optimizer": optimizer, "lr_schedule": lambda t: 0.8**t}
    check("vectors", methods.DNI(predictor_lr_factor=factor), optimizer, options, factor=factor)

"""Scripts in which the stages share state with each other or with the caller, for every executor.

A habit takes a `Script` and fills it in. `outcome` trains it.
"""

import copy
import random
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import sg
from sg import methods
from tests.streams.cases import batches, plain

DATA = batches(16)
LATE = 11
"""By this step the batches overlap, and graphs are replayed."""


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = 1.0

    def forward(self, x):
        return x * self.scale


class OwnForward(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


@dataclass
class Script:
    layers: list
    loss: Any = None
    method: Any = None
    lr_schedule: Any = None
    on_step: Any = None
    before_batch: Any = None
    """Called by the loader, with the step."""
    with_engine: Any = None
    own_forward: bool = False
    seen: Any = None
    """What the script has logged."""

    def add(self, stage, layer):
        layer = layer if isinstance(layer, nn.Module) else Applying(layer)
        self.layers[stage] = nn.Sequential(self.layers[stage], layer)
        return layer


def loader(before_batch):
    for step, batch in enumerate(DATA):
        if before_batch:
            before_batch(step)
        yield batch


def prepared(habit, executor):
    torch.manual_seed(0)
    script = Script(plain(), method=methods.DNI("linear"))
    habit(script)
    model, cuts = (
        (OwnForward(script.layers), ["layers.0", "layers.1"]) if script.own_forward else (script.layers, None)
    )
    engine = sg.Engine(
        model,
        cuts,
        example=DATA[0],
        method=script.method,
        loss=script.loss,
        lr_schedule=script.lr_schedule,
        optimizer=partial(torch.optim.Adam, lr=0.01),
        executor=executor,
        kernels="default",
    )
    if script.with_engine:
        script.with_engine(engine)
    random.seed(0)
    np.random.seed(0)
    return script, engine


def outcome(habit, executor):
    """The metrics, the weights and the log; and how the engine ran."""
    script, engine = prepared(habit, executor)
    with engine:
        metrics = engine.run(loader(script.before_batch), on_step=script.on_step)
        weights = [each.tolist() for each in engine.state_dict()["model"].values()]
        return (metrics, weights, script.seen), engine.describe()


def mixup(script, first=0, in_place=False):
    mix = SimpleNamespace(share=torch.ones(()) if in_place else 1.0)
    script.loss = lambda output, y: (
        mix.share * F.cross_entropy(output, y) + F.cross_entropy(output, y.flip(0))
    )

    def before_batch(step):
        if step >= first and in_place:
            mix.share.data.fill_(1 / (step + 2))
        elif step >= first:
            mix.share = 1 / (step + 2)

    script.before_batch = before_batch


def annealing(script, by, first=0):
    layer = script.add(1, Scaled())

    def anneal(step, metrics=None):
        if step >= first:
            layer.scale = 0.95**step
        return 1.0

    setattr(script, by, anneal)


def on_step_sets_a_setting_late(script):
    settings = SimpleNamespace(scale=1.0)
    script.add(0, lambda x: x * settings.scale)

    def on_step(step, metrics):
        if step == LATE:
            settings.scale = 0.5

    script.on_step = on_step


def torch_scheduler(script):
    schedulers = []

    def with_engine(engine):
        for stage in engine.stages:
            schedulers.append(torch.optim.lr_scheduler.StepLR(stage.part.learner.optimizer, LATE))

    script.with_engine = with_engine
    script.before_batch = lambda step: [each.step() for each in schedulers if step]


def ema_teacher(script, in_loss=True):
    student = script.layers[2]
    teacher = copy.deepcopy(student).requires_grad_(False)
    script.seen = seen = []
    if in_loss:
        script.loss = lambda output, y: F.cross_entropy(output + 100 * teacher.bias, y)

    def update(step):
        teacher.bias.data.lerp_(student.bias.data, 0.5)
        seen.append(teacher.bias[0].item())

    script.before_batch = update


def late_hook(script, method=methods.DNI):
    injectors = []
    script.method, script.with_engine = method(), lambda engine: injectors.extend(engine.injectors.values())

    def before_batch(step):
        for injector in injectors if step == LATE else ():
            injector.register_full_backward_pre_hook(lambda _, grads: (grads[0].sign(),))

    script.before_batch = before_batch


def side_channel(script, own_forward=False, first=0):
    notes = {}

    def write(x):
        if first == 0 or torch.equal(x, DATA[first][0]):
            notes["scale"] = x.detach().abs().mean().item()
        return x

    script.layers[0] = nn.Sequential(Applying(write), script.layers[0])
    script.add(2, lambda x: x * notes.get("scale", 1.0))
    script.own_forward = own_forward


def shared_counter(script):
    calls = 0

    def count(x):
        nonlocal calls
        calls += 1
        return x * (1 + calls % 5)

    script.add(0, count), script.add(2, count)


def loader_reads_a_counter(script):
    stats = SimpleNamespace(calls=0)
    script.seen = seen = []

    def count(x):
        stats.calls += 1
        return x

    script.add(2, count)
    script.before_batch = lambda step: seen.append(stats.calls)


def python_draws(script, stages=(0, 2)):
    for stage in stages:
        script.add(stage, lambda x: x * (random.random() + np.random.rand()))
    script.seen = seen = []
    script.before_batch = lambda step: seen.append(random.random() + np.random.rand())


def on_late_batches(script, function):
    late = [x for x, _ in DATA[LATE:]]
    layer = Applying(lambda x: function(x) if any(torch.equal(x, each) for each in late) else x)
    script.layers[0] = nn.Sequential(layer, script.layers[0])


def rare_python_draw(script):
    on_late_batches(script, lambda x: x * random.random())
    script.before_batch = lambda step: random.random()


def rising_dropout(script):
    dropout = script.add(1, nn.Dropout(0.0))
    script.before_batch = lambda step: setattr(dropout, "p", 0.5 * (step >= LATE))


def rare_log(script):
    script.seen = log = []

    def hook(module, inputs, output):
        if torch.equal(inputs[0], DATA[LATE][0]):
            log.append("spike")

    for layer in script.layers:
        layer.register_forward_hook(hook)


class Trainer:
    """Its loss reaches the whole model, and the history that `on_step` fills now and then."""

    def __init__(self, script):
        self.layers, self.history = script.layers, []
        script.loss, script.on_step, script.seen = self.loss, self.on_step, self.history

    def loss(self, output, labels):
        return F.cross_entropy(output, labels)

    def on_step(self, step, metrics):
        if step % LATE == 0:
            self.history.append(metrics["loss"])


HABITS = {
    "mixup": mixup,
    "late mixup": partial(mixup, first=LATE),
    "late mixup in place": partial(mixup, first=LATE, in_place=True),
    "schedule anneals": partial(annealing, by="lr_schedule"),
    "on_step anneals late": partial(annealing, by="on_step", first=LATE),
    "on_step sets a setting late": on_step_sets_a_setting_late,
    "torch scheduler": torch_scheduler,
    "teacher": ema_teacher,
    "average of weights": partial(ema_teacher, in_loss=False),
    "late hook": late_hook,
    "late hook, delayed": partial(late_hook, method=methods.Delayed),
    "side channel": side_channel,
    "side channel, own forward": partial(side_channel, own_forward=True),
    "late side channel": partial(side_channel, first=LATE),
    "shared counter": shared_counter,
    "loader reads a counter": loader_reads_a_counter,
    "python draws": python_draws,
    "python draws in stage 0": partial(python_draws, stages=[0]),
    "rare python draw": rare_python_draw,
    "rare torch draw": lambda script: on_late_batches(script, lambda x: x + torch.randn_like(x)),
    "rising dropout": rising_dropout,
    "rare log": rare_log,
    "trainer": Trainer,
}

"""A backward pre-hook on `engine.injectors[cut]` sees and replaces the gradient of its stage."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sg
from sg import methods
from sg.engine.executors import Serial, Threads
from sg.engine.executors.cpu_graphs import graphs
from sg.models import TwoRates
from sg.stages.injection import inject
from tests.networks import (
    CLASSES,
    EVERY_METHOD,
    FEATURES,
    WIDTH,
    assert_same_weights,
    batches,
    engine_for,
    network,
)

DATA = batches(14)
SGD = partial(torch.optim.SGD, lr=0.1)


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(graphs, "PATIENCE", 2)


def clip(module, grad_output):
    return tuple(None if each is None else each.clamp(-0.01, 0.01) for each in grad_output)


def shift(module, grad_output):
    return tuple(None if each is None else each + 0.02 for each in grad_output)


def add_noise(module, grad_output):
    return (grad_output[0] + 0.01 * torch.randn_like(grad_output[0]),)


def hooked(trainer, *hooks, **options):
    for injector in trainer.injectors.values():
        for hook in hooks:
            injector.register_full_backward_pre_hook(hook, **options)
    return trainer


@pytest.mark.parametrize("name", sorted(EVERY_METHOD.keys() - {"frozen", "corrected-sparingly"}))
def test_the_stage_updates_from_what_the_hook_returns(name):
    """The first stage ends in a bias, whose gradient is the injected one summed over the batch."""
    model = nn.Sequential(nn.Linear(FEATURES, WIDTH), nn.Linear(WIDTH, CLASSES)).double()
    engine = engine_for(model, DATA, EVERY_METHOD[name](), optimizer=SGD, delay=0)
    seen = []

    def constant(module, grad_output):
        seen.append(module)
        return (torch.full_like(grad_output[0], 0.01),)

    hooked(engine, constant).run(DATA)
    assert len(seen) > 4 and set(seen) == {engine.injectors["0"]}
    # The hook gets each batch's SG and then its true gradient, which takes the SG's place.
    updates = len(DATA) if name == "corrected" else len(seen)
    torch.testing.assert_close(engine.model[0].bias, model[0].bias - 0.1 * 0.01 * 8 * updates)


def test_backprop_with_a_hook_is_a_plain_loop_with_a_tensor_hook():
    model = network()
    engine = hooked(engine_for(model, DATA, methods.Backprop(), optimizer=SGD), clip)
    engine.run(DATA)
    optimizer = SGD(model.parameters())
    for value, y in DATA:
        for stage in model[:-1]:
            value = stage(value)
            value.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        optimizer.zero_grad()
        F.cross_entropy(model[-1](value), y).backward()
        optimizer.step()
    assert_same_weights(engine.model, model)


class Three(nn.Linear):
    def forward(self, x):
        hidden = super().forward(x)
        return hidden.sin(), hidden.tanh(), hidden.cos()


class IgnoresFirst(nn.Linear):
    def forward(self, values):
        return super().forward(values[1] + 2 * values[2])


def fill_unused(module, grad_output):
    assert [each is None for each in grad_output] == [True, False, False]
    return grad_output[2], grad_output[1], 3 * grad_output[2]


@pytest.mark.parametrize("mix", [0.0, 0.5])
@pytest.mark.parametrize("several", [False, True])
def test_hooks_move_from_decouple_to_the_engine_unchanged(several, mix):
    torch.manual_seed(0)
    model = nn.Sequential(Three(FEATURES, WIDTH), IgnoresFirst(WIDTH, CLASSES)) if several else network(3)
    model, cuts = model.double(), ["0"] if several else ["0", "1"]
    method = methods.DNI("linear", backprop_mix=mix)
    engine, plain = (engine_for(model, DATA, method, after=cuts, optimizer=SGD, delay=0) for _ in range(2))
    net = sg.decouple(
        model, cuts, example=DATA[0][0], num_classes=CLASSES, predictor="linear", backprop_mix=mix
    )
    for trainer in (engine, net):
        hooked(hooked(trainer, clip, *[fill_unused] * several), shift, prepend=True)
    optimizer = SGD(net.parameters())
    for x, y in DATA:
        optimizer.zero_grad()
        with net.conditioned_on(y):
            F.cross_entropy(net(x), y).backward()
        optimizer.step()
    engine.run(DATA), plain.run(DATA)
    assert_same_weights(engine.model, model)
    assert not torch.allclose(next(plain.model.parameters()), next(model.parameters()))


def test_a_tensor_that_is_not_at_the_cut_bypasses_the_hooks():
    stage = engine_for(network(2), DATA).stages[0]
    stage.injector.register_full_backward_pre_hook(lambda _, grads: (grads[1], 2 * grads[1]))
    tied, used, unused = (torch.zeros(1) for _ in range(3))
    given = [torch.tensor([3.0]), torch.tensor([5.0])]
    tensors, gradients = inject(stage.injector, stage.part, 0, [tied, used], [unused, used], given)
    assert list(map(id, tensors)) == [id(tied), id(used), id(unused)]
    assert [each.item() for each in gradients] == [3, 10, 5]


def with_changing_hooks(engine):
    """Adds a hook, swaps it and removes it, each once the steps before could have been recorded."""
    engine.run(DATA[:7])
    for hook in (clip, add_noise):
        with engine.injectors["1"].register_full_backward_pre_hook(hook):
            engine.run(DATA)
    engine.run(DATA[:3])
    return engine


@pytest.mark.parametrize("name", ["backprop", "dni-critic", "local", "ddg"])
def test_pure_hooks_are_recorded_and_give_one_result_on_every_executor(name):
    def engine_on(executor):
        return engine_for(network(3, 0.3), DATA, EVERY_METHOD[name](), executor=executor)

    eager = with_changing_hooks(engine_on(Serial(graphs=False)))
    serial, threads = (with_changing_hooks(engine_on(each)) for each in (Serial(), Threads(2)))
    assert_same_weights(serial.model, eager.model, exact=True)
    assert_same_weights(threads.model, eager.model, exact=True)
    # No more than three of these steps had no hook.
    assert serial.executor.describe()["graph_steps"] >= 8


def test_a_hook_added_by_the_loader_takes_effect_on_the_next_batch():
    def trained(executor):
        engine = engine_for(network(), DATA, executor=executor)

        def loader():
            yield from DATA[:10]
            hooked(engine, clip)
            yield from DATA[10:]

        engine.run(loader())
        return engine.model

    assert_same_weights(trained(Serial()), trained(Serial(graphs=False)), exact=True)


@pytest.mark.parametrize("executor", [Serial, partial(Threads, 3)])
@pytest.mark.parametrize("name", ["dni-mlp", "ddg"])
def test_a_hook_with_side_effects_sees_every_batch_in_order(name, executor):
    def seen_on(executor):
        engine, seen = engine_for(network(), DATA, EVERY_METHOD[name](), executor=executor, delay=2), []
        engine.injectors["2"].register_full_backward_pre_hook(lambda _, grads: seen.append(grads[0]))
        engine.run(DATA)
        return torch.stack(seen)

    seen = seen_on(executor())
    assert len(seen) == len(DATA)
    assert seen.equal(seen_on(Serial(graphs=False)))


@pytest.mark.parametrize("arm", ["locked", "no_feedback", "dni"])
def test_a_hook_stops_the_fast_one_of_two_networks(arm):
    model = TwoRates((4, 3), 3, width=8)
    data = [(torch.randn(5, 4, 3), torch.randint(3, (5, 3))) for _ in range(3)]
    before = copy.deepcopy(model)
    engine = sg.Engine(model, ["fast"], example=data[0], method=methods.TwoNetworks(arm), optimizer=SGD)
    hooked(engine, lambda _, grad_output: (None, 0 * grad_output[1])).run(data)
    assert_same_weights(model.fast, before.fast, exact=True)
    assert not model.slow.core.weight_hh_l0.equal(before.slow.core.weight_hh_l0)


def test_a_wrong_shape_is_refused():
    engine = hooked(engine_for(network(), DATA), lambda _, grad_output: (grad_output[0][:1],))
    with pytest.raises(sg.StageError, match="pre-hook at cut '0' returned a gradient of shape"):
        engine.run(DATA)

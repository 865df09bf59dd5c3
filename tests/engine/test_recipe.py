"""Clipping, accumulation and parameter groups, against plain loops."""

import copy
import io
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sg
from sg import methods
from sg.engine.executors import Serial
from tests.networks import EVERY_METHOD, assert_same_weights, batches, engine_for, network

DATA = batches(20)
SGD = partial(torch.optim.SGD, lr=0.3, momentum=0.5, weight_decay=0.01)
CLIP = 0.3


def rate(step):
    return 0.95**step


def plain_loop(model, data, clip=None, accumulate=1, optimizer=None, clipped_together=None):
    optimizer = optimizer or SGD(model.parameters())
    rates = [group["lr"] for group in optimizer.param_groups]
    for step, (inputs, labels) in enumerate(data):
        (F.cross_entropy(model(inputs), labels) / accumulate).backward()
        if (step + 1) % accumulate == 0:
            for module in (clipped_together or [model]) if clip else ():
                nn.utils.clip_grad_norm_(module.parameters(), clip)
            for group, first in zip(optimizer.param_groups, rates, strict=True):
                group["lr"] = first * rate(step)
            optimizer.step()
            optimizer.zero_grad()
    return model


def trained(model, data, method=None, **options):
    engine = engine_for(
        model, data, method or methods.Backprop(), **{"optimizer": SGD, "lr_schedule": rate} | options
    )
    engine.run(data)
    return engine


@pytest.mark.parametrize("executor", ["serial", "threads"])
@pytest.mark.parametrize(("clip", "accumulate"), [(CLIP, 1), (None, 3), (CLIP, 3), (100.0, 1)])
def test_backprop_equals_a_plain_loop_in_graphs_too(executor, clip, accumulate):
    engine = trained(network(), DATA, clip=clip, accumulate=accumulate, executor=executor)
    assert_same_weights(engine.model, plain_loop(network(), DATA, clip, accumulate))
    assert engine.describe()["executor"]["graph_steps"] > 3


class Irregular(nn.Module):
    """A tied readout, a stage without weights, and a weight that only some batches use."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.rare, self.squash = nn.Linear(5, 4), nn.Linear(4, 4), nn.Tanh()

    def forward(self, x):
        hidden = self.squash(self.first(x))
        hidden = self.rare(hidden) if x[0, 0] > 0.5 else hidden
        return hidden @ self.first.weight[:, :4]


@pytest.mark.parametrize("accumulate", [1, 2])
def test_the_global_norm_counts_tied_and_unused_weights_as_a_plain_loop_does(accumulate):
    model = Irregular().double()
    data = sorted(DATA[:2], key=lambda batch: -batch[0][0, 0]) + DATA[2:]
    data[0] = data[0][0].abs() + 1, data[0][1]
    engine = trained(model, data, after=["first", "squash"], clip=0.05, accumulate=accumulate)
    assert_same_weights(engine.model, plain_loop(model, data, 0.05, accumulate))


def test_sparse_gradients_are_accumulated_and_clipped_like_dense_ones():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(6, 3), nn.Linear(3, 4)).double()
    data, optimizer = [(labels.roll(1), labels) for _, labels in DATA], partial(torch.optim.SGD, lr=0.3)
    sparse = copy.deepcopy(model)
    sparse[0].sparse = True
    engine = trained(sparse, data, clip=0.1, accumulate=2, optimizer=optimizer)
    assert_same_weights(engine.model, plain_loop(model, data, 0.1, 2, optimizer(model.parameters())))


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_parameters_hook_sees_each_sum_before_it_is_clipped(accumulate):
    def triple(parameter):
        parameter.grad.mul_(3)

    model = network()
    engine = engine_for(
        model, DATA, methods.Backprop(), optimizer=SGD, lr_schedule=rate, clip=CLIP, accumulate=accumulate
    )
    for each in (model, engine.model):
        each[1][0].weight.register_post_accumulate_grad_hook(triple)
    engine.run(DATA)
    assert_same_weights(engine.model, plain_loop(model, DATA, CLIP, accumulate))


@pytest.mark.parametrize("accumulate", [1, 3])
def test_a_decoupled_method_clips_each_stage_alone(accumulate):
    # Without a delay, its gradients are backprop's.
    engine = trained(network(), DATA, methods.Delayed(), delay=0, clip=CLIP, accumulate=accumulate)
    model = network()
    assert_same_weights(engine.model, plain_loop(model, DATA, CLIP, accumulate, clipped_together=model))


def test_each_stage_and_predictor_steps_by_the_clip_once_it_has_its_batches():
    sgd = partial(torch.optim.SGD, lr=1.0)
    engine = engine_for(network(2), DATA, methods.DNI("linear"), optimizer=sgd, clip=1e-3, accumulate=2)
    parts = [part for stage in engine.stages for part in stage.parts]

    def weights():
        return [nn.utils.parameters_to_vector(part.learner.parameters) for part in parts]

    moves = []
    for batch in DATA[:5]:
        before = weights()
        engine.run([batch])
        moves.append([bool((new != old).any()) for new, old in zip(weights(), before, strict=True)])
        assert all((new - old).norm() <= 1e-3 for new, old in zip(weights(), before, strict=True))
    # Stage 0 has no SG until its predictor, which is one batch late, has made an update.
    assert [list(map(int, each)) for each in zip(*moves, strict=True)] == [
        [0, 0, 0, 1, 0],
        [0, 0, 1, 0, 1],
        [0, 1, 0, 1, 0],
    ]


@pytest.mark.parametrize("name", EVERY_METHOD)
def test_a_resume_in_mid_accumulation_is_exact_on_another_executor(name):
    def engine(executor):
        return engine_for(network(3), DATA, EVERY_METHOD[name](), executor=executor, clip=CLIP, accumulate=3)

    whole, first, second = engine(Serial(graphs=False)), engine("serial"), engine("threads")
    whole.run(DATA)
    first.run(DATA[:13])
    torch.save(first.state_dict(), saved := io.BytesIO())
    second.load_state_dict(torch.load(io.BytesIO(saved.getvalue()), weights_only=True))
    second.run(DATA[13:])
    assert_same_weights(second.model, whole.model, exact=True)


@pytest.mark.parametrize("compensation", ["none", "error_feedback", "look_ahead"])
def test_a_delay_of_as_many_batches_as_an_update_has_is_a_delay_of_one_update(compensation):
    def weights(copies):
        model = nn.Sequential(*(each[::2] for each in network()[:2]), network()[3])
        data = [batch for batch in DATA[:6] for _ in range(copies)]
        method = methods.Delayed(constant=True, compensation=compensation)
        return trained(model, data, method, delay=copies, accumulate=copies, lr_schedule=None).model

    assert_same_weights(weights(3), weights(1))


def test_groups_by_name_equal_pytorchs_and_overlaps_merge():
    groups = [{"params": "vectors", "weight_decay": 0.0}, {"params": ["3", "0.0.w*"], "lr": 0.1}]
    model = network()
    engine = trained(model, DATA, groups=groups)
    norms = [each for layer in model[:3] for each in layer[1].parameters()]
    by_hand = [
        {"params": [model[1][0].weight, model[2][0].weight]},
        {"params": norms, "weight_decay": 0.0},
        {"params": [model[0][0].weight, model[3].weight], "lr": 0.1},
        {"params": [model[3].bias], "lr": 0.1, "weight_decay": 0.0},
    ]
    assert_same_weights(engine.model, plain_loop(model, DATA, optimizer=SGD(by_hand)))


def test_a_group_can_take_a_matrix_from_muon():
    engine = engine_for(network(), DATA, optimizer=sg.optim.muon, groups=[{"params": "1.0", "muon": False}])
    engine.run(DATA[:3])
    states = [engine.stages[k].part.learner.optimizer.state[engine.model[k][0].weight] for k in range(3)]
    assert ["exp_avg" in state for state in states] == [False, True, False]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"clip": 0}, "above 0"),
        ({"accumulate": 1.5}, "whole number"),
        ({"groups": [{"params": "*.bais", "lr": 1}]}, "bais"),
        ({"groups": [{"params": "vectors", "weight_decy": 0}]}, "weight_decay"),
        ({"groups": [{"params": "3", "lr": 1}, {"params": "vectors", "lr": 2}]}, "3.bias a different lr"),
        ({"groups": [{"lr": 1}]}, "under `params`"),
    ],
)
def test_a_bad_recipe_is_refused(options, message):
    with pytest.raises(sg.UsageError, match=message):
        engine_for(network(), DATA, **options)


@pytest.mark.parametrize("options", [{"accumulate": 2}, {"groups": [{"params": "vectors", "lr": 0.1}]}])
def test_a_state_is_refused_by_an_engine_that_would_misread_it(options):
    with pytest.raises(sg.UsageError, match=next(iter(options))):
        engine_for(network(), DATA).load_state_dict(engine_for(network(), DATA, **options).state_dict())

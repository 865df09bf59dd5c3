"""What users' loaders, losses, optimisers and models do. Each gives the right weights or is refused."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import sg
from sg import methods
from tests.networks import EVERY_METHOD, assert_same_weights, batches, engine_for, network

DATA = batches(6)
SGD = partial(torch.optim.SGD, lr=0.05)


def plainly_trained(model, data, optimizer=SGD):
    model = copy.deepcopy(model)
    optimizer = optimizer(model.parameters())
    for x, y in data:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    return model


@pytest.mark.parametrize(("name", "executor"), [("dni-critic", "threads"), ("features-replay", "serial")])
def test_a_loader_may_refill_one_buffer(name, executor):
    def refilling():
        x, y = copy.deepcopy(DATA[0])
        for batch in DATA:
            yield x.copy_(batch[0]), y.copy_(batch[1])

    ours, clean = (engine_for(network(), DATA, EVERY_METHOD[name](), executor=executor) for _ in range(2))
    ours.run(refilling())
    clean.run(DATA)
    assert_same_weights(ours.model, clean.model, exact=True)


def test_a_loss_may_overwrite_its_labels():
    def masking(output, y, in_place):
        return F.cross_entropy(output, (y if in_place else y.clone()).masked_fill_(y == 0, -100))

    engines = [
        engine_for(network(), DATA, methods.Sparse(p=1), loss=partial(masking, in_place=each))
        for each in (True, False)
    ]
    for engine in engines:
        engine.run(copy.deepcopy(DATA))
    assert_same_weights(engines[0].model, engines[1].model, exact=True)


def test_a_loss_that_reaches_into_an_earlier_stage_is_refused():
    model = network()

    def penalised(layer, output, y):
        return F.cross_entropy(output, y) + layer.weight.square().sum()

    with pytest.raises(sg.LeakError, match=r"1\.0\.weight"):
        sg.Engine(model, example=DATA[0], loss=partial(penalised, model[1][0]))
    sg.Engine(model, example=DATA[0], loss=partial(penalised, model[3]), kernels="default")


@pytest.mark.parametrize("name", ["dni-critic", "local", "sg-prop"])
@pytest.mark.parametrize("tokens", [False, True])
def test_a_summed_loss_holds_for_batches_of_any_size(name, tokens):
    def summed(output, y):
        return F.cross_entropy(output.flatten(0, -2), y.flatten(), reduction="sum")

    torch.manual_seed(0)
    shapes = [(4, 6), (2, 3), (3, 6)] if tokens else [(8,), (3,), (5,)]
    data = [(torch.randn(*shape, 5).double(), torch.randint(4, shape)) for shape in shapes]
    if tokens:
        data[0][1][0, :4] = data[2][1][1, :2] = -100
    model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 4)).double()
    counts = [int((y >= 0).sum()) for _, y in data]
    options = {"after": ["1"], "delay": 0, "optimizer": partial(torch.optim.SGD, lr=0.002)}
    ours = engine_for(model, data, EVERY_METHOD[name](), loss=summed, **options)
    # Under plain SGD, a sum is the mean with a rate that many times larger.
    mean = engine_for(model, data, EVERY_METHOD[name](), lr_schedule=counts.__getitem__, **options)
    ours.run(data)
    mean.run(data)
    assert_same_weights(ours.model, mean.model)


def test_a_column_of_int32_labels_still_conditions_the_predictors():
    column = [(x, y.int().unsqueeze(1)) for x, y in DATA]
    ours = engine_for(network(), column, loss=lambda output, y: F.cross_entropy(output, y[:, 0].long()))
    clean = engine_for(network(), DATA)
    ours.run(column)
    clean.run(DATA)
    assert_same_weights(ours.model, clean.model)


def test_an_example_without_labels_is_refused():
    with pytest.raises(sg.UsageError, match="pair"):
        sg.Engine(network(), example=DATA[0][0])


def test_an_optimiser_of_the_whole_model_is_refused():
    model = network()
    with pytest.raises(sg.UsageError, match="parameters that it is given"):
        sg.Engine(model, example=DATA[0], optimizer=lambda _: torch.optim.Adam(model.parameters()))


def test_parameter_groups_keep_their_own_settings():
    def grouped(parameters):
        parameters = list(parameters)
        matrices, others = ([each for each in parameters if each.ndim == ndim] for ndim in (2, 1))
        return torch.optim.AdamW([{"params": matrices, "lr": 0.1}, {"params": others}], fused=True)

    engine = engine_for(network(), DATA, methods.Backprop(), optimizer=grouped)
    engine.run(DATA)
    assert_same_weights(engine.model, plainly_trained(network(), DATA, grouped))


def test_sparse_embeddings_train_with_sgd():
    model = nn.Sequential(nn.Embedding(4, 5, sparse=True), nn.Linear(5, 4)).double()
    data = [(y.flip(0), y) for _, y in DATA]
    engine = engine_for(model, data, methods.Backprop(), optimizer=SGD)
    engine.run(data)
    assert_same_weights(engine.model, plainly_trained(model, data))


class Bounded(nn.Linear):
    """A max-norm constraint, as it is often written."""

    in_place = False

    def forward(self, x):
        bounded = self.weight.data.renorm(2, 0, 0.5)
        self.weight.data = self.weight.data.copy_(bounded) if self.in_place else bounded
        return super().forward(x)


@pytest.mark.parametrize("name", ["backprop", "ddg"])
def test_a_layer_may_replace_its_weights_data(name):
    model = nn.Sequential(nn.Linear(5, 5), Bounded(5, 5), nn.Linear(5, 4)).double()
    ours, clean = (engine_for(model, DATA, EVERY_METHOD[name](), after=["0", "1"], delay=2) for _ in range(2))
    clean.model[1].in_place = True
    ours.run(DATA * 2)
    clean.run(DATA * 2)
    assert_same_weights(ours.model, clean.model, exact=True)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.requires_grad_(True),
        lambda model: model.requires_grad_(False),
        lambda model: model.float(),
        lambda model: model.set_submodule("3", nn.Linear(6, 4).double()),
        lambda model: model.load_state_dict(network().state_dict(), assign=True),
    ],
)
def test_a_model_that_changed_under_the_engine_is_refused(change):
    model = network()
    model[0].requires_grad_(False)
    engine = engine_for(model, DATA)
    change(engine.model)
    with pytest.raises(sg.UsageError, match="new engine"):
        engine.run(DATA)
    assert engine.state_dict()["step"] == 0


def test_a_layer_held_in_eval_mode_stays_so_after_the_user_evaluates():
    model = network()
    model[1][1].eval()
    engine = engine_for(model, DATA)
    engine.model.eval()
    engine.run(DATA)
    assert [int(engine.model[k][1].num_batches_tracked) for k in range(3)] == [6, 0, 6]


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Custom(nn.Module):
    """`middle(self, hidden)` runs between the layers."""

    def __init__(self, middle):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.side, self.last = (nn.Linear(5, width).double() for width in (5, 5, 4))
        self.middle = middle

    def forward(self, x):
        return self.last(self.middle(self, self.first(x)))


def gated_without_gradient(model, hidden):
    with torch.no_grad():
        gate = model.side(hidden)
    return hidden * gate


def scaled_by_weights(model, hidden):
    return hidden * sum(each.norm() for each in model.last.parameters())


@pytest.mark.parametrize(
    "middle", [gated_without_gradient, scaled_by_weights, lambda _, x: Reversed.apply(x)]
)
def test_code_between_the_layers_keeps_its_gradients(middle):
    engine = engine_for(Custom(middle), DATA, methods.Backprop(), after=["first"], optimizer=SGD)
    engine.run(DATA)
    assert_same_weights(engine.model, plainly_trained(Custom(middle), DATA))


def test_noise_between_the_layers_is_drawn_anew():
    model = Custom(lambda model, hidden: hidden + torch.randn(5))
    engine = engine_for(model, DATA, methods.Backprop(), after=["first"], lr_schedule=lambda step: 0.0)
    assert len(set(engine.run(DATA[:1] * 3)["loss"])) == 3


def test_a_change_of_mode_between_runs_is_followed():
    model = Custom(lambda model, hidden: F.dropout(hidden, 0.5, model.side.training))
    engine = engine_for(model, DATA, methods.Backprop(), after=["first"], optimizer=SGD)
    engine.model.side.eval(), model.side.eval()
    engine.run(DATA)
    assert_same_weights(engine.model, plainly_trained(model, DATA))


class Recomputed(nn.Linear):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False).tanh()


def test_checkpointing_is_right_with_onednn_products():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 256), Recomputed(256, 256), nn.Linear(256, 4))
    data = batches(2, size=64, dtype=torch.float32)
    engine = engine_for(model, data, methods.Backprop(), after=["0"], optimizer=SGD, kernels="onednn")
    engine.run(data)
    torch.testing.assert_close(engine.model.state_dict(), plainly_trained(model, data).state_dict())


@pytest.mark.parametrize("name", ["local", "unlocked"])
def test_a_stage_without_weights_gets_helpers_of_the_models_precision(name):
    model = nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 4)).double()
    engine = engine_for(model, DATA, EVERY_METHOD[name](), after=["0", "1"])
    engine.run(DATA)
    helpers = engine.stages[1].helpers.values()
    assert {each.dtype for part in helpers for each in part.module.parameters()} == {torch.float64}


def test_a_shared_readout_must_lie_in_the_last_stage():
    model = nn.Sequential(nn.Linear(5, 6), nn.Linear(6, 4), nn.LogSoftmax(-1)).double()
    with pytest.raises(sg.UsageError, match="last stage"):
        engine_for(model, DATA, methods.Local(share_readout=True), after=["0", "1"])


def test_dfa_trains_the_layers_below_a_frozen_head():
    frozen = network()
    frozen[3].requires_grad_(False)
    ours, whole = (engine_for(model, DATA, methods.DFA()) for model in (frozen, network()))
    ours.run(DATA, 1)
    whole.run(DATA, 1)
    assert_same_weights(ours.model[:3], whole.model[:3])


def test_a_batch_of_one_under_batch_norm_names_the_stage():
    with pytest.raises(sg.UsageError, match=r"stage 0 .* more than 1 value"):
        engine_for(network(), batches(1, size=1))


@pytest.mark.parametrize("setting", ["alpha", "predictor_lr_factor"])
@pytest.mark.parametrize("value", [-1.0, float("nan")])
def test_a_negative_or_undefined_weight_is_refused(setting, value):
    with pytest.raises(sg.UsageError, match=setting):
        methods.SGProp(**{setting: value})


def test_a_trainable_lstm_may_run_under_no_grad():
    class Teacher(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.student = nn.LSTM(5, 5), nn.Linear(5, 5)

        def forward(self, x):
            with torch.no_grad():
                hint = self.lstm(x)[0]
            return self.student(x) + hint

    data = batches(3, dtype=torch.float32)
    engine = engine_for(nn.Sequential(Teacher(), nn.Linear(5, 4)), data, after=sg.Balanced(2))
    assert len(engine.run(data)["loss"]) == 3

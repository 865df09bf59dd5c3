"""A recorded step must give the eager step's numbers to the bit, or not be used."""

import copy
import random
import types
from collections import namedtuple
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import sg
from sg import methods, models
from sg.benchmark.resources import peak_bytes
from sg.benchmark.workload import EngineTrainer
from sg.engine.executors import Serial, Threads
from sg.engine.executors.cpu_graphs import graphs
from tests.networks import EVERY_METHOD, WIDTH, assert_same_weights, batches, engine_for, network

DATA = batches(16)
STRENGTH = 1.0


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(graphs, "PATIENCE", 2)


def compared(make, train=None, executor=Serial):
    """Trains with and without graphs, demands the same numbers, and says how the graphs were used."""
    outcomes = []
    for enabled in (False, True):
        engine = make(executor=executor(graphs=enabled))
        outcomes.append((engine, train(engine) if train else [engine.run(DATA[:6]), engine.run(DATA[6:])]))
    (eager, expected), (recorded, found) = outcomes
    assert found == expected
    assert_same_weights(recorded.model, eager.model, exact=True)
    assert eager.executor.describe()["graph_steps"] == 0
    return recorded.executor.describe()


def with_layer(make_layer, **options):
    def make(executor):
        model = network()
        model[1].append(make_layer())
        return sg.Engine(model, example=DATA[0], method=methods.DNI("linear"), executor=executor, **options)

    return make


@pytest.mark.parametrize(("executor", "delay"), [(Serial, 0), (partial(Threads, 3), 2)])
@pytest.mark.parametrize("name", EVERY_METHOD)
@pytest.mark.sampled("executor", "delay")
def test_every_method_with_dropout_and_a_falling_rate(name, executor, delay):
    def make(**options):
        method = EVERY_METHOD[name]()
        return engine_for(network(3, 0.3), DATA, method, delay=delay, lr_schedule=lambda t: 0.9**t, **options)

    # A random plan must come several times before it is recorded.
    passes = 16 if name in ("sparse", "unlocked") else 4
    used = compared(make, lambda engine: [engine.run(DATA) for _ in range(passes)], executor)
    assert used["graph_steps"] >= 5, used


IMAGES, TOKENS = (1, 12, 12), (8,)
MODELS = {
    "fcn": lambda: (models.FCN(IMAGES, 5, width=128), IMAGES, {"kernels": "onednn"}),
    "cnn": lambda: (models.CNN(IMAGES, 5, channels=4), IMAGES, {"method": methods.DNI("conv")}),
    "resnet": lambda: (models.ResNet(IMAGES, 5, width=4), IMAGES, {"after": sg.Balanced(3)}),
    "gpt": lambda: (models.GPT(TOKENS, 5, width=16), TOKENS, {"after": sg.Balanced(2)}),
    "lstm": lambda: (models.RNN(IMAGES, 5, width=8), IMAGES, {"after": [], "method": methods.RecurrentDNI()}),
    "gru": lambda: (models.RNN(IMAGES, 5, "gru", 8), IMAGES, {"after": [], "method": methods.RecurrentDNI()}),
}


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.sampled("precision")
def test_every_built_in_model_through_evaluations_and_a_short_batch(name, precision):
    torch.manual_seed(0)
    model, shape, options = MODELS[name]()
    sizes = [128 if name == "fcn" else 4] * 6 + [3]
    data = [
        torch.randint(5, (2, size, *shape)).unbind()
        if shape == TOKENS
        else (torch.randn(size, *shape), torch.randint(5, (size,)))
        for size in sizes
    ]

    def train(engine):
        found = []
        for _ in range(2):
            found += [engine.run(data), engine.diagnose(*data[0]), engine.predict(data[0][0]).tolist()]
            engine.state_dict()
        return found

    used = compared(partial(engine_for, model, data, precision=precision, **options), train)
    assert used["graph_steps"] >= 7, used


class Gated(nn.Module):
    share = 0.5

    def __init__(self):
        super().__init__()
        self.settings = types.SimpleNamespace(shift=0.0)
        self.options = {"scales": [1.0]}
        self.register_buffer("offset", torch.zeros(WIDTH, dtype=torch.float64))

    def forward(self, x):
        return (
            self.gate(x + self.offset + self.settings.shift)
            * self.options["scales"][0]
            * self.share
            * len(self.offset)
        )

    def gate(self, x):
        return x * torch.sigmoid(F.gelu(x) * STRENGTH)


def _doubled(module, inputs, output):
    return 2 * output


CHANGES = {
    "attribute": lambda layer, patch: setattr(layer, "share", 0.9),
    "settings": lambda layer, patch: setattr(layer.settings, "shift", 1.0),
    "nested list": lambda layer, patch: layer.options["scales"].insert(0, 3.0),
    "class attribute": lambda layer, patch: patch.setattr(Gated, "share", 0.9),
    "method": lambda layer, patch: patch.setattr(Gated, "gate", lambda self, x: -x),
    "global": lambda layer, patch: patch.setitem(globals(), "STRENGTH", 5.0),
    "buffer's values": lambda layer, patch: layer.offset.add_(1),
    "buffer": lambda layer, patch: setattr(layer, "offset", layer.offset + 1),
    "buffer's data": lambda layer, patch: setattr(layer.offset, "data", layer.offset + 1),
    "buffer's shape": lambda layer, patch: setattr(layer.offset, "data", layer.offset.data[:1]),
    "hook": lambda layer, patch: layer.register_forward_hook(_doubled),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_two_batches_takes_effect_at_once(change):
    def make(executor):
        model = network()
        model[1].append(Gated())
        return sg.Engine(model, example=DATA[0], method=methods.DNI("linear"), executor=executor)

    def train(engine):
        def changing():
            yield from DATA[:8]
            assert engine.executor.describe()["graph_steps"] == 4 * engine.executor.graphs
            CHANGES[change](engine.model[1][-1], patch)
            yield from DATA

        with pytest.MonkeyPatch.context() as patch:
            return engine.run(changing())

    assert compared(make, train)["graph_steps"] >= 14


@pytest.mark.parametrize("what", ["closure", "weight hook", "global hook", "eval", "autocast"])
def test_a_change_between_two_runs_takes_effect_at_once(what):
    smoothing = 0.0

    def loss(output, labels):
        return F.cross_entropy(output, labels, label_smoothing=smoothing)

    data = batches(8, dtype=torch.float32)

    def train(engine):
        nonlocal smoothing
        smoothing, handle = 0.0, None
        engine.run(data)
        if what == "closure":
            smoothing = 0.5
        elif what == "weight hook":
            engine.model[0][0].weight.register_hook(torch.neg)
        elif what == "global hook":
            handle = nn.modules.module.register_module_forward_hook(
                lambda module, _, output: -output if isinstance(module, nn.Tanh) else None
            )
        elif what == "eval":
            engine.model[0][1].eval()
        try:
            with torch.autocast("cpu", enabled=what == "autocast"):
                return engine.run(data)
        finally:
            handle and handle.remove()

    make = partial(engine_for, network(dtype=torch.float32), data, methods.DNI("linear"), loss=loss)
    assert compared(make, train)["graph_steps"] >= 4


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.calls, self.seen = function, 0, []
        self.register_buffer("mean", torch.zeros(WIDTH, dtype=torch.float64))

    def forward(self, x):
        return self.function(self, x)


def _counting(self, x):
    self.calls += 1
    return x * (1 + self.calls // 12)


class _Clipping(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / max(1.0, gradient.abs().max().tolist())


class _Coin:
    def __init__(self):
        self.heads = random.random() < 2


def _swapping(self, x):
    """The address ends where it began, as it does whenever the allocator reuses a block."""
    kept, self.mean.data = self.mean.data, x.detach().mean(0)
    x = x - self.mean
    self.mean.data = kept
    return x


UNRECORDABLE = {
    "assigned data": (_swapping, "assigns"),
    "constructor": (lambda self, x: x * _Coin().heads, "random"),
    "branch on a value": (lambda self, x: x if x[0, 0] > -0.9 else -x, "reads a tensor's value"),
    "tolist": (lambda self, x: x * (x[0, 0].tolist() > -0.9), "tolist"),
    "tolist by name": (lambda self, x: x * (getattr(x[0, 0], "tolist")() > -0.9), "tolist"),  # noqa: B009
    "tolist in backward": (lambda self, x: _Clipping.apply(x), "tolist"),
    "tensor from values": (lambda self, x: x * torch.tensor([x[0, 0].detach()]), "Python's values"),
    "mask": (lambda self, x: x + x[x > -9].mean(), "mask"),
    "counter": (_counting, "state"),
    "log": (lambda self, x: self.seen.append(x.detach()) or x, "state"),
    "numpy": (lambda self, x: x * np.sqrt(2), "numpy"),
    "python's random": (lambda self, x: x * (random.random() < 2), "random"),
    "print": (lambda self, x: print(end="") or x, "print"),
}


@pytest.mark.parametrize("executor", [Serial, Threads])
@pytest.mark.parametrize("name", UNRECORDABLE)
def test_what_a_recording_would_miss_runs_eagerly_and_says_why(name, executor):
    function, reason = UNRECORDABLE[name]
    used = compared(with_layer(lambda: Applying(function)), executor=executor)
    assert used["graph_steps"] == 0
    # Threads may first catch a change in the middle of another batch's step.
    assert reason in used["eager"] or (executor is Threads and "state" in used["eager"])


def test_a_schedule_that_also_sets_an_attribute_is_followed():
    def make(executor):
        layer = Gated()

        def schedule(step):
            layer.share = 0.5 if step < 9 else 0.1
            return 1.0

        return with_layer(lambda: layer, lr_schedule=schedule)(executor)

    assert compared(make)["graph_steps"] >= 5


def test_a_fallback_after_graphs_have_run_is_reported():
    engine = engine_for(network(), DATA)
    engine.run(DATA)
    assert engine.executor.describe()["eager"] is None
    engine.model[0].register_forward_hook(lambda *_: print(end=""))
    engine.run(DATA)
    assert "print" in engine.executor.describe()["eager"]


def test_a_layer_that_opts_out_of_the_callers_autocast_stays_out():
    class Exact(nn.Linear):
        def forward(self, x):
            with torch.autocast("cpu", enabled=False):
                return super().forward(x.float())

    data = batches(10, dtype=torch.float32)
    model = nn.Sequential(Exact(5, 6), nn.Linear(6, 4))

    def train(engine):
        with torch.autocast("cpu", cache_enabled=False):
            return engine.run(data)

    assert compared(partial(engine_for, model, data), train)["graph_steps"] == 6


def test_writing_into_slices_takes_no_more_memory_from_a_graph():
    def filling(self, x):
        large = x.new_zeros(16, 500, *x.shape)
        for index in range(16):
            large[index] = x
        return large.mean((0, 1))

    peaks = []
    for enabled in (False, True):
        engine = with_layer(lambda: Applying(filling))(Serial(graphs=enabled))
        engine.run(DATA[:5])
        peaks.append(peak_bytes(EngineTrainer(engine, iter(DATA)), torch.device("cpu")))
    assert engine.executor.describe()["graph_steps"] == 4
    assert peaks[1] < 1.3 * peaks[0]


class UnusedNorm(nn.BatchNorm1d):
    def forward(self, x):
        super().forward(x)
        torch.rand(3)
        return x + torch.rand_like(x)


class Reshaping(nn.Module):
    def forward(self, x):
        kept = x * 2
        turned = kept.detach().t_()
        kept[:, 0] = 0
        return kept + turned.t() + torch.cat(x.chunk(2, 1)[::-1], 1)


RECORDABLE = {
    "unused statistics and draws": lambda: UnusedNorm(WIDTH, dtype=torch.float64),
    "views changed in place": Reshaping,
    "attention": lambda: nn.TransformerEncoderLayer(WIDTH, 2, 8, dtype=torch.float64),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH).double()),
}


@pytest.mark.parametrize("name", RECORDABLE)
def test_users_own_layers_are_recorded(name):
    used = compared(with_layer(RECORDABLE[name]))
    assert used["graph_steps"] == len(DATA) - 4, used


def test_a_late_message_keeps_the_type_of_its_container():
    pair = namedtuple("Pair", "first second")
    data = [(pair(x, x.flip(1)), y) for x, y in DATA]

    class Joining(nn.Linear):
        def forward(self, first, second):
            return super().forward(first * second)

    model = nn.Sequential(Joining(5, 6), nn.Linear(6, 4)).double()

    def make(executor):
        stages = list(copy.deepcopy(model))
        return sg.Engine(stages, example=data[0], method=methods.Delayed(recompute=True), executor=executor)

    assert compared(make, lambda engine: engine.run(data))["graph_steps"] == len(data) - 4


def test_a_metric_with_one_element_is_read_as_a_number():
    class Reporting(methods.Worker):
        def train(self, number, **message):
            result = super().train(number, **message)
            return result | {"metrics": {"loss": result["metrics"]["loss"].reshape(1)}}

    class Method(methods.Backprop):
        def workers(self, stages, example):
            return [Reporting(stage) for stage in stages]

    found, expected = (engine_for(network(), DATA, kind()).run(DATA) for kind in (Method, methods.Backprop))
    assert found == expected


def test_checkpointing_with_dropout_keeps_its_numbers():
    def dropping(self, x):
        return checkpoint(F.dropout, x, use_reentrant=False)

    assert "checkpointing" in compared(with_layer(lambda: Applying(dropping)))["eager"]


def test_a_model_with_a_forward_of_its_own_is_recorded_with_any_optimiser():
    class Skipping(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.head = nn.Linear(5, 6), nn.Linear(6, 6), nn.Linear(6, 4)

        def forward(self, x):
            x = self.first(x).relu()
            return self.head(x + self.second(x))

    make = partial(engine_for, Skipping().double(), DATA, after=["first"], optimizer=torch.optim.RMSprop)
    used = compared(make)
    assert used["graph_steps"] == len(DATA) - 4, used


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda x, y: (x, y + 7), sg.StageError, r"stage 0 .* step 17\. .*got the label"),
        (lambda x, y: (x * torch.nan, y), sg.NonFiniteError, r"stage 0 .* nan at step 17"),
    ],
)
def test_bad_data_gets_the_same_message_from_a_graph(spoil, error, message):
    engine = engine_for(network(), DATA, methods.DNI("linear"))
    with pytest.raises(error, match=message):
        engine.run([*DATA, spoil(*DATA[0])])
    assert engine.executor.describe()["graph_steps"] == 13

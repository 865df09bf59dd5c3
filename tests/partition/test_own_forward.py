"""What users do with a model that has its own `forward`."""

import copy
import gc
import pickle
import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from greenlet import greenlet
from torch import nn
from torch.autograd import grad
from torch.utils.checkpoint import checkpoint

from sg import Engine, methods
from sg.engine.executors import Serial, Threads
from sg.engine.executors.cpu_graphs import graphs
from sg.errors import StageError, UsageError
from sg.partition.interception import FunctionInterception, rebind_function_calls
from sg.python_state.generators import generator_state
from tests.networks import assert_same_weights
from tests.partition.programs import Scale, program
from tests.partition.test_random_programs import reruns_equal_resumed_passes
from tests.partition.training import SGD, engine_of, plain_loop, trained, trained_with_a_restart
from tests.streams.simulated import SimulatedStreams
from tests.zoo import Specimen

RECOMPUTE, LINEAR = partial(methods.Delayed, recompute=True), partial(methods.DNI, "linear")


class Skipping(nn.Module):
    """`side` goes round both cuts."""

    def __init__(self, wrap=lambda block: block):
        super().__init__()
        self.side = nn.Linear(4, 6)
        self.a, self.b, self.c = (wrap(nn.Sequential(nn.Linear(4, 4), nn.Tanh())) for _ in range(3))
        self.head = nn.Linear(10, 3)

    def forward(self, x):
        side = self.side(x)
        return self.head(torch.cat([self.c(self.b(self.a(x))), side], dim=1))


def built(make=Skipping, cuts=("a", "b"), loss=lambda: F.cross_entropy, steps=6):
    torch.manual_seed(0)
    batches = [(torch.randn(5, 4), torch.randint(3, (5,))) for _ in range(steps)]
    return Specimen(make(), list(cuts), batches, loss())


def sequential(wrap=lambda block: block):
    return nn.Sequential(*(wrap(nn.Sequential(nn.Linear(4, 4), nn.Tanh())) for _ in range(3)))


EITHER_FORM = pytest.mark.parametrize(("make", "cuts"), [(Skipping, "ab"), (sequential, "01")])


def assert_like_a_plain_loop(make, **options):
    assert_same_weights(trained(make().double(), **options), plain_loop(make().double()))


def _as_on_serial(rank, make, method):
    found, expected = make(), make()
    trained(found, method(), executor="distributed"), trained(expected, method())
    assert_same_weights(found.model, expected.model, exact=True)
    if isinstance(found.loss, nn.Module):
        assert_same_weights(found.loss, expected.loss, exact=True)


# Skips


class Guess(nn.Linear):
    def __init__(self, site):
        super().__init__(site.features, site.features)

    def forward(self, activation, labels):
        return super().forward(activation)


def test_a_skip_gets_a_predictor_at_each_cut_that_it_crosses():
    specimen, rate, seen = built().double(), 0.05, []
    model = copy.deepcopy(specimen.model)
    engine = engine_of(specimen, methods.DNI(Guess), delay=0, optimizer=partial(torch.optim.SGD, lr=rate))
    predictors = [stage.helpers["predictor"].module.members for stage in engine.stages[:2]]
    first, second = copy.deepcopy(predictors)
    engine.injectors["b"].register_full_backward_pre_hook(lambda _, gradients: seen.append(gradients))
    engine.run(specimen.batches)

    def guesses(members, tensors):
        return [member(tensor.detach(), None) for member, tensor in zip(members, tensors, strict=True)]

    def leaves(tensors):
        return [each.detach().requires_grad_() for each in tensors]

    everything = nn.ModuleList([model, first, second])
    optimizer = torch.optim.SGD(everything.parameters(), lr=rate)
    for (x, y), hooked in zip(specimen.batches, seen, strict=True):
        optimizer.zero_grad()
        at_a = [model.a(x), model.side(x)]
        after_a = leaves(at_a)
        at_b = [model.b(after_a[0]), after_a[1]]
        after_b = leaves(at_b)
        F.cross_entropy(model.head(torch.cat([model.c(after_b[0]), after_b[1]], dim=1)), y).backward()
        for members, outputs, later in [(second, at_b, after_b), (first, at_a, after_a)]:
            guessed = guesses(members, outputs)
            synthetic = [each.detach() / len(x) for each in guessed]
            torch.autograd.backward(outputs, synthetic)
            for guess, leaf in zip(guessed, later, strict=True):
                ((guess - len(x) * leaf.grad).square().sum() / len(x)).backward()
            if members is second:
                torch.testing.assert_close(list(hooked), synthetic)
        optimizer.step()
    assert_same_weights(nn.ModuleList([engine.model, *predictors]), everything)


def test_the_true_gradient_of_a_skip_is_in_the_diagnosis():
    specimen = built().double()
    engine, model, (x, y) = engine_of(specimen, methods.DNI(Guess)), specimen.model, specimen.batches[0]
    at_b = [model.b(model.a(x)), model.side(x)]
    true = grad(F.cross_entropy(model.head(torch.cat([model.c(at_b[0]), at_b[1]], dim=1)), y), at_b)
    members = engine.stages[1].helpers["predictor"].module.members
    guessed = [member(each, None) for member, each in zip(members, at_b, strict=True)]
    flat = (torch.cat([each.flatten() for each in tensors]) for tensors in (guessed, true))
    (cosine,) = (value for name, value in engine.diagnose(x, y).items() if "cos" in name and "b" in name)
    assert cosine == pytest.approx(F.cosine_similarity(*flat, dim=0).item(), abs=1e-5)


def test_free_running_gives_what_serial_gives_for_the_same_order():
    make = partial(program, [["keep_in_a_list"], ["use_the_skip"], ["pop_the_list"]])
    order = ["111", "101", "011", "110", "001", "111"]
    expected = trained(make(), LINEAR(), free_running=order)
    assert not torch.equal(expected.first.weight, trained(make(), LINEAR()).first.weight)
    assert_same_weights(trained(make(), LINEAR(), free_running=order, executor=Threads(3)), expected, True)
    free = engine_of(make(), LINEAR(), free_running=True, executor=Threads(3))
    free.run(make().batches)
    assert_same_weights(free.model, trained(make(), LINEAR(), free_running=free.order.taken), exact=True)


@pytest.mark.parametrize("method", [methods.Backprop, LINEAR, methods.Delayed])
def test_cpu_graphs_replay_a_model_with_skips(method, monkeypatch):
    monkeypatch.setattr(graphs, "PATIENCE", 2)
    recording = Serial(graphs=True)
    found, expected = (
        trained(built(steps=20), method(), executor=each) for each in (recording, Serial(graphs=False))
    )
    assert_same_weights(found, expected, exact=True)
    assert recording.describe()["graph_steps"] >= 5, recording.describe()


@pytest.mark.parametrize("method", [methods.Backprop, LINEAR])
def test_the_simulated_gpu_captures_a_model_with_skips(method, monkeypatch):
    monkeypatch.setattr("sg.stages.learner._on_gpu", lambda parameter: True)
    streams = SimulatedStreams()
    found, expected = (
        trained(built(steps=20), method(), executor=each, optimizer=None) for each in (streams, "serial")
    )
    assert_same_weights(found, expected, exact=True)
    assert streams.describe()["eager"] == {}


# Python that once went wrong

PROGRAMS = {
    "function of a skip": [["keep_in_a_variable"], ["function_of_the_skip"], ["function_of_the_skip"]],
    "function's result skips": [["function_in_numpy"], [], ["use_the_skip"]],
    "cache": [["fill_a_cache"], ["fill_a_cache"], []],
    "counter": [["count"], ["anneal"], ["count"]],
    "overwritten input": [["overwrite_the_input"], [], []],
    "reshaped in place": [["reshape_in_place"], [], []],
    "attribute": [["keep_in_an_attribute"], [], []],
    "weight in three stages": [[], ["tied_layer"], ["tied_transpose"]],
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_trains_as_in_a_plain_loop_and_reruns_alike(name, plain_draws):
    assert_like_a_plain_loop(partial(program, PROGRAMS[name]))
    reruns_equal_resumed_passes(program(PROGRAMS[name]))


def test_a_bare_weight_after_a_dropped_layer_stays_in_its_stage():
    assert_like_a_plain_loop(partial(program, [[], ["bare_weight"], ["bare_weight"]], ["dropped"] * 2))


def test_a_cache_that_is_empty_after_a_restart_is_filled_again():
    make = partial(program, PROGRAMS["cache"])
    restarted = trained_with_a_restart(make, RECOMPUTE)
    assert_same_weights(restarted.model, trained(make(), RECOMPUTE()), exact=True)


def test_reruns_on_threads_leave_a_counter_right():
    make = partial(program, [["count"], [], []])
    found, expected = (trained(make(), RECOMPUTE(), executor=each) for each in (Threads(3), "serial"))
    assert_same_weights(found, expected, exact=True)
    assert (
        found.stages[0]["0"].calls == expected.stages[0]["0"].calls == 6 + 4
    )  # its own recomputations count


@pytest.mark.parametrize(
    ("steps", "words"),
    [
        ([["keep_detached"], ["overwrite_the_skip"], []], "also uses a view"),
        ([["keep_a_view"], ["use_the_skip"], ["overwrite_the_skip"]], "also uses a view"),
        ([[], ["overwrite_the_skip", "checkpointed"], []], "inside activation checkpointing"),
    ],
)
def test_a_write_that_would_be_lost_is_refused(steps, words):
    with pytest.raises(UsageError, match=words):
        engine_of(program(steps))


class TiedUnderCheckpoint(Skipping):
    def forward(self, x):
        hidden = self.b(self.a(self.c(x)))
        return checkpoint(self.c, hidden, use_reentrant=False)


def test_a_rank_recomputes_with_the_current_value_of_a_tied_weight(two_ranks):
    two_ranks.call(_as_on_serial, partial(built, TiedUnderCheckpoint), methods.Backprop)


class Casting(Skipping):
    def forward(self, x):
        with torch.autocast("cpu"):
            return super().forward(x).float()


@pytest.mark.parametrize("method", [LINEAR, RECOMPUTE])
def test_the_models_own_autocast_never_serves_old_weights(method):
    class Uncached(Skipping):
        def forward(self, x):
            with torch.autocast("cpu", cache_enabled=False):
                return super().forward(x).float()

    found, expected = (trained(built(kind), method(), executor=Threads(1)) for kind in (Casting, Uncached))
    assert_same_weights(found, expected, exact=True)
    assert not torch.is_autocast_enabled("cpu")


# Losses


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_scale = nn.Parameter(torch.tensor(0.3))

    def forward(self, output, labels):
        return F.cross_entropy(output * self.log_scale.exp(), labels)


@EITHER_FORM
def test_a_losses_own_parameters_are_trained_saved_and_shared(make, cuts, two_ranks):
    make = partial(built, make, cuts, Tempered)
    found, expected = make(), make()
    trained(found), plain_loop(expected)
    assert expected.loss.log_scale.item() != pytest.approx(0.3, abs=1e-3)
    for each in (found, trained_with_a_restart(make, methods.Backprop)):
        torch.testing.assert_close(each.loss.state_dict(), expected.loss.state_dict())
        torch.testing.assert_close(each.model.state_dict(), expected.model.state_dict())
    two_ranks.call(_as_on_serial, make, methods.Backprop)


def with_a_late_penalty(make, cuts):
    specimen, calls = built(make, cuts), []

    def loss(output, labels):
        calls.append(None)
        weights = specimen.model.parameters() if len(calls) > 2 else ()
        return F.cross_entropy(output, labels) + sum(each.square().sum() for each in weights)

    specimen.loss = loss
    return specimen


@EITHER_FORM
@pytest.mark.parametrize("executor", [Serial, partial(Threads, 3)])
def test_backprop_follows_a_penalty_that_is_switched_on_later(make, cuts, executor):
    assert_like_a_plain_loop(partial(with_a_late_penalty, make, cuts), executor=executor())


@EITHER_FORM
def test_a_decoupled_method_refuses_that_penalty(make, cuts):
    with pytest.raises((StageError, UsageError), match="use weight decay"):
        trained(with_a_late_penalty(make, cuts), LINEAR())


class Remembering(nn.Module):
    def __init__(self, keep):
        super().__init__()
        self.first, self.gate, self.last = nn.Linear(4, 4), nn.Identity(), nn.Linear(4, 3)
        self.keep, self.previous = keep, torch.zeros(4)

    def forward(self, x):
        hidden = self.first(x + self.previous)
        self.previous = self.keep(hidden.detach()[0])
        return self.last(self.gate(hidden).relu_())


def remembering(keep):
    torch.manual_seed(0)
    batches = [(torch.randn(5, 4), torch.randint(3, (5,))) for _ in range(4)]
    return Specimen(Remembering(keep), ["gate"], batches, F.cross_entropy)


def test_a_kept_tensor_that_missed_a_write_is_refused_and_a_clone_is_not():
    with pytest.raises((StageError, UsageError), match="kept from an earlier batch"):
        trained(remembering(lambda tensor: tensor))
    assert_like_a_plain_loop(partial(remembering, torch.clone))


# Kinds of module


@EITHER_FORM
def test_a_compiled_block_runs_its_compiled_code(make, cuts):
    calls = []

    def backend(graph, inputs):
        return lambda *args: calls.append(None) or graph(*args)

    torch.compiler.reset()
    specimen = built(partial(make, partial(torch.compile, backend=backend)), cuts, steps=12).double()
    engine = engine_of(specimen)
    calls.clear()
    engine.run(specimen.batches)
    assert len(calls) == 3 * 12
    expected = plain_loop(built(make, cuts, steps=12).double())
    torch.testing.assert_close(list(specimen.model.parameters()), list(expected.parameters()))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("method", [methods.DNI, methods.Corrected, methods.Delayed])
def test_compiled_stages_train_as_plain_ones_do(backend, method):
    def weights(compiles):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6), nn.Tanh()) for _ in range(3)))
        batches = [(torch.randn(5, 6).double(), torch.randint(6, (5,))) for _ in range(8)]
        model.double()
        for stage in model if compiles else ():
            stage.compile(backend=backend)
        with Engine(model, ["0", "1"], example=batches[0], method=method()) as engine:
            engine.run(batches)
        return model.state_dict()

    torch.compiler.reset()
    torch.testing.assert_close(weights(compiles=True), weights(compiles=False))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_scripted_submodules_train_and_rerun():
    from torch.jit._script import script  # no longer public, but libraries still make such modules

    def make():
        model = Skipping()
        model.side, model.c = script(model.side), script(model.c)
        return model

    assert_like_a_plain_loop(partial(built, make))
    assert_same_weights(trained(built(make), RECOMPUTE()), trained(built(), RECOMPUTE()), exact=True)


@EITHER_FORM
def test_lazy_modules_are_initialised_and_trained(make, cuts):
    lazy = partial(make, lambda block: nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.Tanh()))
    specimen = built(lazy, cuts).double()
    engine = engine_of(specimen)
    expected = copy.deepcopy(specimen)
    engine.run(specimen.batches)
    assert_same_weights(specimen.model, plain_loop(expected))


def test_a_hook_that_a_sequential_gets_between_runs_is_called():
    specimen, expected = (built(sequential, "01").double() for _ in range(2))
    engine, optimizer = engine_of(specimen), SGD(expected.model.parameters())
    for half in (specimen.batches[:3], specimen.batches[3:]):
        engine.run(half)
        for x, y in half:
            optimizer.zero_grad()
            F.cross_entropy(expected.model(x), y).backward()
            optimizer.step()
        for model in (specimen.model, expected.model):
            model.register_forward_hook(lambda _, inputs, output: 2 * output + inputs[0])
    assert_same_weights(specimen.model, expected.model)


# What is left behind


@pytest.mark.parametrize("method", [methods.Backprop, LINEAR, methods.Delayed, RECOMPUTE])
def test_tensors_and_paused_passes_do_not_pile_up(method):
    def alive():
        kinds = [type(each) for each in gc.get_objects()]
        return kinds.count(torch.Tensor), kinds.count(greenlet)

    specimen = program([["keep_in_a_list", "count"], ["keep_in_an_attribute"], ["pop_the_list"]])
    engine = engine_of(specimen, method(), executor=Serial(graphs=False))
    engine.run(specimen.batches * 2)
    gc.collect()
    gc.disable()  # a cycle would hold a batch's activations for long
    try:
        engine.run(specimen.batches)
        before = alive()
        engine.run(specimen.batches * 5)
        assert alive() == before
    finally:
        gc.enable()


def test_setting_up_leaves_the_model_and_the_generators_as_they_were():
    steps = [
        ["count", "python_draw", "dropout"],
        ["anneal", "numpy_draw"],
        ["count_in_a_buffer", "fill_a_cache"],
    ]
    specimen = program(steps)
    model = specimen.model
    random.seed(1), np.random.seed(1)
    attributes = [dict(vars(each)) for each in model.modules()]
    weights, generators, pytorch = copy.deepcopy(model), generator_state(), torch.get_rng_state()
    engine_of(specimen, LINEAR())
    assert [dict(vars(each)) for each in model.modules()] == attributes
    assert generator_state() == generators and torch.equal(torch.get_rng_state(), pytorch)
    assert_same_weights(model, weights, exact=True)
    assert "apply" not in vars(torch.autograd.Function.__base__)


class Hooking(Skipping):
    early = True

    def forward(self, x):
        side = self.side(x)
        if self.early:
            side.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        hidden = self.b(self.a(x + side[:, :4]))
        if not self.early:
            side.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        return self.head(torch.cat([hidden, side], dim=1))


def test_a_hook_on_a_skip_sees_its_whole_gradient_or_is_refused():
    assert_like_a_plain_loop(partial(built, Hooking))
    late = built(Hooking)
    late.model.early = False
    with pytest.raises(UsageError, match="before the cut"):
        engine_of(late)


def test_a_function_that_was_bound_to_an_attribute_is_intercepted_and_still_pickles():
    holder = nn.Module()
    holder.scale, holder.table = Scale.apply, [Scale.apply]
    rebind_function_calls(holder)
    x, seen = torch.randn(3, 4), []
    with FunctionInterception(lambda apply, *args: seen.append(args) or apply(*args)):
        for function in (holder.scale, holder.table[0]):
            assert function(x, x).equal(x * x)
    assert len(seen) == 2
    assert pickle.loads(pickle.dumps(holder.scale))(x, x).equal(x * x)

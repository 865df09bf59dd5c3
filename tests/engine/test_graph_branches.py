"""CPU graphs of models that branch on their batch, and of models from transformers."""

import gc
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.llama import modeling_llama

from sg import methods
from sg.engine.executors import Serial, Threads
from sg.engine.executors.cpu_graphs import graphs
from sg.python_state import PythonState
from sg.python_state.calls import checked_calls
from tests.partition.training import engine_of, seed_all
from tests.zoo import Specimen, specimen


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(graphs, "PATIENCE", 1)


def compared(make, executor=Serial, method=methods.Backprop, between=lambda step: None):
    """How the run with graphs went, which must give the weights of the run without."""
    weights = []
    for with_graphs in (False, True):
        case = make()
        engine = engine_of(case, method(), executor=executor(graphs=with_graphs), tied="freeze")
        seed_all()
        for step in range(0, len(case.batches), 6):
            between(step)
            engine.run(case.batches[step : step + 6])
        weights.append(case.model.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    return engine.describe()["executor"]


class Branching(nn.Module):
    def __init__(self, test):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last, self.test = nn.Linear(3, 3), nn.Linear(3, 2), test

    def forward(self, x):
        hidden = self.first(x)
        return self.last(hidden.tanh() if self.test(x, hidden) else hidden.sin())


def through_a_view(x, hidden):
    signs = torch.zeros(2)
    signs[1:].copy_(x[0, :1])
    return signs.sum() > 0


def weights_through_a_view(x, hidden):
    signs = x[0] * 1
    signs[1:].copy_(hidden.detach()[0, 1:])
    return signs.sum() > 0


def overwritten_later(x, hidden):
    flag = x[0, 0] > 0
    taken = bool(flag)
    flag.logical_not_()
    return taken


def branching(test):
    model, x = Branching(test), torch.randn(36, 4, 3)
    return Specimen(model, ["first"], [(each, each[:, 0].gt(0).long()) for each in x], F.cross_entropy)


@pytest.mark.parametrize("executor", [Serial, Threads])
@pytest.mark.parametrize(
    "test",
    [lambda x, _: x[0, 0] > 0, lambda x, _: x[0, 0] > 0 and x[1, 0] > 0, through_a_view, overwritten_later],
)
def test_each_branch_on_the_batch_gets_a_graph(test, executor):
    assert compared(lambda: branching(test), executor)["graph_steps"] > (18 if executor is Serial else 0)


@pytest.mark.parametrize(
    "test", [lambda _, hidden: hidden.sum() > 0, lambda *_: torch.rand(()) > 0.5, weights_through_a_view]
)
def test_a_branch_on_weights_or_draws_stays_eager(test):
    found = compared(lambda: branching(test))
    assert found["graph_steps"] == 0 and "reads a tensor's value" in found["eager"]


def steady(name, steps=18):
    """Batches of one shape. Where there is a mask, every third has no padding."""
    found = specimen(name, 0.1)
    padded, (inputs, labels) = found.batches[0], found.batches[4]
    if "attention_mask" in inputs:
        inputs = inputs | {"attention_mask": torch.ones_like(inputs["attention_mask"])}
    return replace(found, batches=[padded, padded, (inputs, labels)] * (steps // 3))


@pytest.mark.parametrize(
    ("name", "executor", "method"),
    [
        ("llama", Serial, methods.Backprop),
        ("llama", Threads, methods.DNI),
        ("bert", Serial, methods.Local),
        ("vit", Serial, methods.Backprop),
    ],
)
def test_transformers_get_graphs(name, executor, method):
    assert compared(lambda: steady(name), executor, method)["graph_steps"] > 0


SETTINGS = {"factor": 1.0}


def anneal(step):
    SETTINGS["factor"] = 1 / (1 + step)


def annealed_attention(module, query, *others, **keywords):
    return sdpa_attention_forward(module, query * SETTINGS["factor"], *others, **keywords)


def test_code_that_only_a_registry_holds_keeps_the_steps_eager(monkeypatch):
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "sdpa", annealed_attention)
    found = compared(lambda: steady("llama"), between=anneal)
    assert found["graph_steps"] == 0 and "annealed_attention" in found["eager"]


def test_a_method_that_is_patched_in_mid_run_is_followed(monkeypatch):
    original = modeling_llama.LlamaMLP.forward

    def patch(step):
        anneal(min(step, 12))
        forward = (lambda self, x: original(self, x) * SETTINGS["factor"]) if step else original
        if step <= 6:
            monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", forward)

    found = compared(lambda: steady("llama", 42), between=patch)
    assert found["graph_steps"] > 0, found


def test_a_swapped_class_and_a_trusted_classes_data_are_followed(monkeypatch):
    original, cases = modeling_llama.LlamaMLP.forward, []
    monkeypatch.setattr(modeling_llama.LlamaMLP, "options", {}, raising=False)
    monkeypatch.setattr(
        modeling_llama.LlamaMLP, "forward", lambda self, x: original(self, x) * self.options["k"]
    )

    class Doubled(modeling_llama.LlamaMLP):
        def forward(self, x):
            return 2 * super().forward(x)

    def make():
        modeling_llama.LlamaMLP.options["k"] = 1.0
        cases.append(specimen("llama"))
        return replace(cases[-1], batches=cases[-1].batches[:1] * 24)

    def change(step):
        if step == 6:
            cases[-1].model.model.layers[0].mlp.__class__ = Doubled
        if step == 18:
            modeling_llama.LlamaMLP.options["k"] = 3.0

    assert compared(make, between=change)["graph_steps"] > 6


def test_a_finaliser_that_the_collector_runs_is_not_the_steps_code():
    class Garbage:
        def __del__(self):
            finalised.append(True)

    state, reasons, finalised, garbage = PythonState([[specimen("llama").model]]), [], [], Garbage()
    garbage.cycle = garbage
    with checked_calls(state, reasons.append):
        del garbage
        enough_for_a_collection = list(map(list, [()] * 10**6))
        anneal(0)
    del enough_for_a_collection
    gc.collect()
    assert finalised and gc.isenabled() and len(reasons) == 1 and "anneal" in reasons[0]

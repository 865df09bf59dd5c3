"""Whichever private name PyTorch drops, sg gives the same numbers or refuses at set-up."""

import pkgutil
import re
import sys
from functools import cache, partial
from pathlib import Path
from types import ModuleType

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sg
from sg import methods, torch_internals
from sg.engine.executors import Serial
from sg.engine.executors.cpu_graphs import graphs
from tests.networks import batches, engine_for, network

SOURCE = Path(torch_internals.__file__)
DATA = batches(7, dtype=torch.float32)
ENGINES, PAUSED = {"adam", "adamw", "paused"}, {"paused"}
# The names for which there is no plain path, and what each stops.
REFUSED = {
    **dict.fromkeys(["_raw_saved_", "unpack_hook", "_sequence_nr", "_set_sequence_nr"], ENGINES),
    **dict.fromkeys(["_compiled_call_impl", "_call_impl", "_use_count"], PAUSED),
    "torch.overrides:_get_current_function_mode": PAUSED,
    "torch._C:_autograd._top_saved_tensors_default_hooks": PAUSED,
    "torch._C:_current_autograd_node": {"decouple"},
    "torch._C:_current_graph_task_id": {"adamw", "decouple"},
}
UNREPORTED = {
    "torch._dynamo:config",
    "torch._functorch.pyfunctorch:temporarily_clear_interpreter_stack",
    "_torchdynamo_orig_callable",
    "torch.utils._python_dispatch:TorchDispatchMode",
    "torch._C:_autograd._get_current_graph_task_keep_graph",
}


def load(source, monkeypatch):
    """Puts a fresh import of `source` in the place of sg's module. PyTorch itself needs its names."""
    fresh = ModuleType("fresh_internals")
    monkeypatch.setitem(sys.modules, fresh.__name__, fresh)
    exec(source, vars(fresh))
    for name, value in vars(fresh).items():
        if not name.startswith("_"):
            monkeypatch.setattr(torch_internals, name, value)


def remove(name, monkeypatch):
    source, count = re.subn(rf'(?<=[."]){re.escape(name)}\b', f"{name}_gone", SOURCE.read_text())
    assert count
    load(source, monkeypatch)


def change_signature(name, monkeypatch):
    resolve = pkgutil.resolve_name

    def changed(*, new_argument):
        raise AssertionError

    with monkeypatch.context() as patch:
        patch.setattr(pkgutil, "resolve_name", lambda each: changed if each == name else resolve(each))
        load(SOURCE.read_text(), monkeypatch)


def in_engine(hooked=False, **options):
    model = network(2, dtype=torch.float32)
    if hooked:
        model.register_forward_hook(lambda *_: None)
    engine = engine_for(model, DATA, methods.DNI("linear"), executor=Serial(graphs=True), **options)
    return lambda: (engine.run(DATA), engine.model.state_dict())


def in_own_loop():
    net = sg.decouple(network(2, dtype=torch.float32), ["0"], example=DATA[0][0], predictor="linear")
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)

    def train():
        for x, y in DATA[:3]:
            optimizer.zero_grad()
            F.cross_entropy(net(x), y).backward()
            optimizer.step()
        return list(net.parameters())

    return train


SET_UPS = {
    "adam": partial(in_engine, clip=0.1, accumulate=2),
    "adamw": partial(in_engine, optimizer=torch.optim.AdamW, loss=nn.CrossEntropyLoss(reduction="sum")),
    "paused": partial(in_engine, hooked=True),
    "decouple": in_own_loop,
}


@cache
def with_every_name():
    return {use: set_up()() for use, set_up in SET_UPS.items()}


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(graphs, "PATIENCE", 1)


@pytest.mark.parametrize(
    ("name", "lose"),
    [(name, remove) for name in torch_internals.NAMES]
    + [(name, change_signature) for name in torch_internals.NAMES if ":" in name],
)
@pytest.mark.sampled("lose")
def test_a_lost_name_changes_no_number_or_is_refused_at_set_up(name, lose, monkeypatch):
    expected, mode = with_every_name(), torch_internals.TorchDispatchMode
    lose(name, monkeypatch)
    for use, set_up in SET_UPS.items():
        if use in REFUSED.get(name, ()):
            with pytest.raises(sg.UsageError, match=re.escape(f"torch {torch.__version__}")):
                set_up()
        else:
            torch.testing.assert_close(set_up()(), expected[use], rtol=0, atol=0)
    assert torch_internals.TorchDispatchMode is mode
    assert bool(torch_internals.fallbacks()) == (name not in {*REFUSED, *UNREPORTED} or "_top_saved" in name)


def test_this_pytorch_has_every_feature():
    features = [each for each in vars(torch_internals).values() if isinstance(each, torch_internals.Feature)]
    assert [each.obstacle for each in features] == [None] * len(features) and features


def test_describe_says_why_the_steps_are_eager(monkeypatch):
    def described():
        engine = engine_for(network(2, dtype=torch.float32), DATA, methods.DNI("linear"))
        engine.run(DATA)
        return engine.describe()

    assert described()["executor"]["graph_steps"] > 0
    remove("torch._C:_DisableAutocast", monkeypatch)
    found = described()
    assert found["executor"]["graph_steps"] == 0
    assert "_DisableAutocast" in found["executor"]["eager"]
    assert found["torch_fallbacks"] == [found["executor"]["eager"]]


def test_a_function_mode_is_noticed_without_a_private_name():
    engine = engine_for(network(2, dtype=torch.float32), DATA, methods.DNI("linear"))
    engine.run(DATA)
    replayed = engine.executor.describe()["graph_steps"]
    with torch.overrides.BaseTorchFunctionMode():
        engine.run(DATA)
    assert engine.executor.describe()["graph_steps"] == replayed > 0
    assert "function mode" in engine.executor.describe()["eager"]


@pytest.mark.parametrize("name", [each for each in torch_internals.NAMES if re.search("mkldnn|_top_", each)])
def test_onednn_gives_way_to_the_default_product(name, monkeypatch):
    model = nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 4))
    data = [(torch.randn(128, 128), torch.randint(4, (128,)))] * 3
    expected = engine_for(model, data).run(data)
    remove(name, monkeypatch)
    engine = engine_for(model, data, kernels="onednn")
    assert engine.run(data) == expected
    assert engine.describe()["kernels"] == "default"


def test_no_other_file_uses_a_private_name():
    private = re.compile(r"\btorch(\.\w+)*\.(_[A-Za-z]|jit\b)|from torch\S* import .*\b_[A-Za-z]")
    attributes = {re.split("[:.]", name)[-1] for name in torch_internals.NAMES}
    attributes = {name for name in attributes if name.startswith("_")}
    # The GPU's and the ranks' names cannot be tried here, and the benchmark trains nothing for a user.
    exempt = {"streams", "distributed", "benchmark", SOURCE.name}
    found = [
        f"{path.name}: {line.strip()}"
        for path in SOURCE.parent.rglob("*.py")
        if exempt.isdisjoint(path.relative_to(SOURCE.parent).parts)
        for line in path.read_text(encoding="utf-8").splitlines()
        if private.search(line) or any(re.search(rf"""[."']{name}""", line) for name in attributes)
    ]
    assert not found

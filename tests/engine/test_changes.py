"""Graphs of both kinds follow every kind of change to what a stage reads."""

import types
from collections import OrderedDict

import numpy as np
import pytest

from sg.engine.executors import Serial
from sg.engine.executors.cpu_graphs import graphs
from tests.habits import loader, prepared
from tests.streams.simulated import SimulatedStreams

SCALE = 1.0


def dict_key(script):
    table = {"a": 2.0}
    script.add(1, lambda x: x * table.get("a", 1.0))
    return lambda: table.update(b=table.pop("a"))


def moved_item(script):
    first, second = [2.0, 3.0], [4.0]
    script.add(1, lambda x: x * len(first) + len(second))
    return lambda: second.insert(0, first.pop())


def dict_order(script):
    table = OrderedDict(a=1.0, b=2.0)
    script.add(1, lambda x: x * list(table.values())[0])  # noqa: RUF015
    return lambda: table.move_to_end("a")


def global_variable(script):
    globals()["SCALE"] = 1.0
    script.add(1, lambda x: x * SCALE)
    return lambda: globals().update(SCALE=2.0)


def closure(script):
    scale = 1.0
    script.add(1, lambda x: x * scale)

    def change():
        nonlocal scale
        scale = 2.0

    return change


def attribute_of(make):
    def habit(script):
        owner = make()
        owner.scale = 1.0
        script.add(1, lambda x: x * owner.scale)
        return lambda: setattr(owner, "scale", 2.0)

    return habit


def array(script):
    values = np.ones(2)
    script.add(1, lambda x: x * float(values[0]))
    return lambda: values.fill(2)


def hook(script):
    layer = script.layers[1][0]
    return lambda: layer.register_forward_hook(lambda _, inputs, output: 2 * output)


def optimizer_setting(script):
    groups = []
    script.with_engine = lambda engine: groups.extend(engine.stages[1].part.learner.optimizer.param_groups)
    return lambda: groups[0].update(betas=(0.5, 0.6))


KINDS = {each.__name__: each for each in (dict_key, moved_item, dict_order, global_variable, closure, array)}
KINDS |= {
    "hook": hook,
    "optimizer": optimizer_setting,
    "class": attribute_of(lambda: type("Settings", (), {})),
    "module": attribute_of(lambda: types.ModuleType("settings")),
    "slots": attribute_of(type("Settings", (), {"__slots__": ["scale"]})),
}
EXECUTORS = {"cpu": Serial, "gpu": SimulatedStreams}
CALLERS = ["loader", "lr_schedule", "on_step", "between runs"]


@pytest.fixture(autouse=True)
def _quick_graphs(monkeypatch):
    monkeypatch.setattr(graphs, "PATIENCE", 2)
    monkeypatch.setattr("sg.stages.learner._on_gpu", lambda parameter: True)


def losses(kind, executor, by, at):
    def habit(script):
        change = kind(script)

        def at_its_step(step, metrics=None):
            if step == at:
                change()
            return 1.0

        script.seen = at_its_step
        script.before_batch = at_its_step if by == "loader" else None
        if by in ("lr_schedule", "on_step"):
            setattr(script, by, at_its_step)

    script, engine = prepared(habit, executor)
    batches = loader(script.before_batch)
    if by == "between runs":
        engine.run(batches, at)
        script.seen(at)
    return engine.run(batches, at + 3 - engine.step, on_step=script.on_step)["loss"]


# One guard serves both kinds of graph, and the simulated GPU is slow.
@pytest.mark.parametrize(
    ("name", "device"),
    [
        *((name, "cpu") for name in KINDS),
        *((name, "gpu") for name in ("moved_item", "hook", "optimizer", "class")),
    ],
)
def test_a_change_during_replay(name, device):
    index = list(KINDS).index(name)
    by = CALLERS[(index + (device == "gpu")) % len(CALLERS)]
    assert losses(KINDS[name], EXECUTORS[device](), by, 7) == losses(KINDS[name], Serial(graphs=False), by, 7)


def once(script):
    """The stage takes the flag down again, so that the step after the change differs from all others."""
    flags = types.SimpleNamespace(double=False)

    def layer(x):
        if flags.double:
            flags.double = False
            return 2 * x
        return x

    script.add(1, layer)
    return lambda: setattr(flags, "double", True)


@pytest.mark.parametrize("device", EXECUTORS)
@pytest.mark.parametrize("at", [2, 3, 4])
def test_a_change_while_graphs_are_made(at, device):
    assert losses(once, EXECUTORS[device](), "loader", at) == losses(once, Serial(graphs=False), "loader", at)

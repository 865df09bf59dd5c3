"""Stages that run side by side must read what they would read on the serial executor."""

import copy
import gc
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from tqdm import tqdm

import sg
from sg import methods
from sg.engine.executors import Serial, Threads
from sg.engine.executors.cpu_graphs import graphs
from tests import habits
from tests.habits import DATA, HABITS, LATE, loader, outcome, prepared
from tests.zoo import specimen

pytestmark = pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(graphs, "PATIENCE", 2)


@pytest.mark.parametrize("name", HABITS)
def test_threads_give_the_serial_result(name):
    assert outcome(HABITS[name], Threads(3))[0] == outcome(HABITS[name], Serial(graphs=False))[0]


def unforeseen_on_step(script, at=LATE):
    settings = SimpleNamespace(scale=1.0)
    script.add(2, lambda x: x * settings.scale)
    script.on_step = lambda step, _: step == at and setattr(settings, "scale", 0.5)


def unforeseen_draw(script):
    habits.on_late_batches(script, nn.Dropout(0.5).__call__)


@pytest.mark.parametrize("habit", [unforeseen_on_step, partial(unforeseen_on_step, at=15), unforeseen_draw])
def test_what_comes_too_late_is_refused_and_the_engine_goes_on(habit):
    script, engine = prepared(habit, Threads(3))
    try:
        metrics = engine.run(loader(None), on_step=script.on_step)
    except sg.StageError as error:
        assert "executor=serial" in str(error)
        resumed = prepared(habit, "serial")[1]
        resumed.load_state_dict(copy.deepcopy(engine.state_dict()))
        if script.on_step:
            resumed.model[2][-1].function = engine.model[2][-1].function
        assert engine.run(DATA) == resumed.run(DATA)
    else:  # the threads happened to be idle at that step
        assert metrics == outcome(habit, "serial")[0][0]


def test_a_failing_schedule_leaves_whole_steps():
    _, engine = prepared(
        lambda script: setattr(script, "lr_schedule", lambda step: 1 / (5 - step)), "threads"
    )
    with pytest.raises(ZeroDivisionError):
        engine.run(DATA)
    assert engine.state_dict()["step"] == 5


@pytest.mark.parametrize("method", [methods.DNI, methods.Delayed])
def test_on_step_and_the_schedule_are_called_once_a_step(method):
    def calls(executor):
        steps, rates = [], []

        def habit(script):
            script.method, script.lr_schedule = method(), lambda step: rates.append(step) or 1.0

        engine = prepared(habit, executor)[1]
        for part in (DATA[:7], DATA[7:]):
            engine.run(part, on_step=lambda *call: steps.append(call))
        assert engine.describe()["lock_step"] is None
        return steps, rates

    steps, rates = calls("serial")
    assert [step - 1 for step, _ in steps] == rates == list(range(len(DATA)))
    assert calls(Threads(3)) == (steps, rates)


def refilling():
    buffers = [each.clone() for each in DATA[0]]
    for batch in DATA:
        yield [buffer.copy_(each) for buffer, each in zip(buffers, batch, strict=True)]


class OwnLoader:
    def __init__(self, model):
        self.model, self.count = model, 0

    def __iter__(self):
        for batch in DATA:
            self.count += 1
            yield batch


SAMPLES = TensorDataset(*map(torch.cat, zip(*DATA, strict=True)))
LOADERS = {
    "DataLoader": lambda _: DataLoader(SAMPLES, 8),
    "workers": lambda _: DataLoader(SAMPLES, 8, num_workers=1),
    "tqdm": lambda _: tqdm(DATA),
    "refilling": lambda _: refilling(),
    "holds the model": OwnLoader,
}


@pytest.mark.parametrize("name", LOADERS)
def test_a_loader_that_shares_nothing_leaves_the_stages_side_by_side(name):
    engine = prepared(lambda _: None, Threads(3))[1]
    assert engine.run(LOADERS[name](engine.model)) == prepared(lambda _: None, "serial")[1].run(DATA)
    assert engine.describe()["lock_step"] is None


def test_a_hugging_face_models_stages_stay_side_by_side():
    llama = specimen("llama")
    engine = sg.Engine(llama.model, llama.cuts, example=llama.batches[0], loss=llama.loss, executor="threads")
    engine.run(llama.batches, on_step=lambda step, metrics: None)
    assert engine.describe()["lock_step"] is None


def test_lock_step_for_a_loader_ends_with_it():
    script, engine = prepared(HABITS["average of weights"], "threads")
    engine.run(loader(script.before_batch), 3)
    assert engine.describe()["lock_step"] == "the loader uses the model"
    engine.run(DATA, 3)
    assert engine.describe()["lock_step"] is None


@pytest.mark.parametrize(("shares", "expected"), [(False, "threads"), (True, "serial")])
def test_auto_picks_serial_for_stages_that_share_state(shares, expected):
    torch.set_num_threads(2)
    model, log = nn.Sequential(*(nn.Linear(256, 256) for _ in range(3))), []
    for layer in model if shares else model[:1]:
        layer.register_forward_hook(lambda *_: log.append(0))
    example = torch.randn(64, 256), torch.randint(4, (64,))
    assert sg.Engine(model, example=example, method=methods.DNI("linear")).executor.name == expected


@pytest.mark.parametrize("workers", [1, 2, 5])
def test_paused_passes_under_rapid_thread_switches(workers):
    def habit(script):
        habits.mixup(script, first=LATE)
        script.own_forward, script.method = True, methods.Delayed()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        found = outcome(habit, Threads(workers))[0]
    finally:
        sys.setswitchinterval(interval)
    assert found == outcome(habit, "serial")[0]


@pytest.mark.parametrize("executor", ["serial", "threads"])
def test_state_that_keeps_changing_is_not_kept(executor):
    class Note:
        pass

    notes = {}
    engine = prepared(lambda script: script.add(1, lambda x: x * len(notes)), executor)[1]

    def changing():
        for step, batch in enumerate(DATA * 3):
            notes.clear()
            notes[step] = Note()
            yield batch

    engine.run(changing())
    gc.collect()
    assert sum(type(each) is Note for each in gc.get_objects()) <= 2

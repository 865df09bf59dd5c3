"""A GPU trains as a CPU does, whose steps the other tests hold against plain references."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sg
from sg import methods
from sg.engine.executors import Streams
from sg.optim import muon
from sg.runs import compose, run
from sg.trees import call_with, map_tensors
from tests.partition.training import SGD, engine_of, seed_all
from tests.streams import cases
from tests.zoo import ZOO, specimen

pytestmark = pytest.mark.gpu


def assert_close_weights(found, expected, tolerance=1e-6):
    """The GPU holds the rate in float32, which limits the agreement of float64 runs."""
    found, expected = found.state_dict(), expected.state_dict()
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, check_device=False)


def on_both(train):
    return [train(device) for device in ("cuda", "cpu")]


def doubled(device, **options):
    data = [(x.double(), y) for x, y in cases.batches(24)]
    network = lambda: [each.double() for each in cases.plain(4)]  # noqa: E731
    engine = cases.build("auto", network, data, device=device, **options)
    engine.run(data)
    return engine.model


@pytest.mark.parametrize("path", cases.METHOD_FILES, ids=lambda path: path.stem)
def test_every_method(path):
    assert_close_weights(*on_both(lambda device: doubled(device, method=cases.method_from(path))))


RECIPES = {
    "clip": {"clip": 0.05},
    "accumulate": {"accumulate": 3, "clip": 0.05},
    "groups": {"groups": [{"params": "vectors", "lr": 0.01}]},
    "int8": {"codec": "int8"},
}


@pytest.mark.parametrize("method", [methods.Backprop, methods.DNI, methods.Corrected])
@pytest.mark.parametrize("recipe", RECIPES)
def test_the_recipe(recipe, method):
    assert_close_weights(*on_both(lambda device: doubled(device, method=method(), **RECIPES[recipe])))


def test_muon_gives_the_serial_result():
    data = cases.batches(20, size=32, width=64)
    network = partial(cases.noisy, 4, 64)
    cases.assert_serial_result(Streams(), network, data, device="cuda", optimizer=muon)


def steady(name):
    """Each shape comes often enough to be captured, with other values every time."""
    found = specimen(name).double()
    same_shape = [found.batches[0], found.batches[4]]
    return replace(found, batches=[*found.batches, *same_shape * 6, *found.batches[:2]])


@pytest.mark.parametrize("method", [methods.Backprop, methods.DNI])
@pytest.mark.parametrize("name", ZOO)
@pytest.mark.sampled("method")
def test_the_zoo(name, method):
    def train(device):
        found = steady(name)
        if name == "wav2vec2":  # it draws with the CPU's generator, which a GPU stage seeds otherwise
            found.model.config.layerdrop = 0.0
        optimizer = partial(SGD, lr=0.002)
        with engine_of(
            found, method(), executor="auto", device=device, tied="freeze", optimizer=optimizer
        ) as engine:
            seed_all()
            engine.run(found.batches)
        return found.model

    assert_close_weights(*on_both(train), tolerance=1e-5)


@pytest.mark.parametrize("predictor", ["auto", "linear", "mlp"])
@pytest.mark.parametrize("name", ["llama", "roberta", "resnet"])
def test_decouple(name, predictor):
    def train(device):
        found = specimen(name).double()
        batches = map_tensors(lambda each: each.to(device), found.batches)
        options = {"loss": found.loss, "tied": "freeze", "predictor": predictor}
        net = sg.decouple(found.model.to(device), found.cuts, example=batches[0][0], **options)
        optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
        for inputs, labels in batches:
            optimizer.zero_grad()
            with net.conditioned_on(labels):
                found.loss(call_with(net, inputs), labels).backward()
            optimizer.step()
        return found.model

    assert_close_weights(*on_both(train), tolerance=1e-5)


@pytest.mark.parametrize("options", [{"loss": F.cross_entropy}, {"num_classes": 3, "predictor": "linear"}])
def test_decouple_under_float16_and_a_grad_scaler_follows_float32(options):
    def train(is_mixed):
        torch.manual_seed(0)
        model = nn.Sequential(*cases.plain(3, 32)).cuda()
        start = model[0][0].weight.detach().clone()
        data = map_tensors(torch.Tensor.cuda, cases.batches(20, 64, 32))
        net = sg.decouple(model, ["0", "1"], example=data[0][0], **options)
        optimizer = torch.optim.SGD(net.parameters(), lr=0.05)
        scaler = torch.amp.GradScaler(init_scale=1024, enabled=is_mixed)
        for x, y in data:
            optimizer.zero_grad()
            with net.conditioned_on(y), torch.autocast("cuda", enabled=is_mixed):
                loss = F.cross_entropy(net(x), y)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        return model[0][0].weight.detach() - start

    found, expected = train(True), train(False)
    assert (found - expected).norm() < 0.05 * expected.norm()


README = Path(__file__).parents[2] / "README.md"
RUNS = {
    "quickstart": ["+experiment=quickstart"],
    "default": [],
    "corrected": ["method=corrected", "optim=muon", "train.clip=1.0"],
    "resnet": ["model=resnet", "data.crop=1"],
    "bf16": ["train.precision=bf16"],
    "copy": ["+experiment=copy_dni"],
    "characters": ["+experiment=char_dni"],
    "rows": ["+experiment=rows_dni", "data=digits", "method.positions=1"],
    "llama": ["+experiment=tiny_llama", f"data.path={README}", "data.context=16"],
}


@pytest.mark.parametrize("name", RUNS)
def test_a_run_resumes_to_the_same_weights(name, tmp_path):
    def weights(folder, steps):
        settings = ["device=cuda", f"train.steps={steps}", "lr_schedule.horizon=40", "train.select_by=null"]
        config = replace(compose([*RUNS[name], *settings]), out_dir=str(tmp_path / folder))
        return run(config, progress=False, plot=False)["weights_sha256"]

    weights("parts", 17)
    assert weights("parts", 40) == weights("whole", 40)

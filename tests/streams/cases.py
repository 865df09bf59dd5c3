"""Networks, data and the comparison with the serial executor, for the simulated GPU and a real one."""

import copy
import importlib
from functools import partial
from pathlib import Path

import torch
import yaml
from torch import nn

from sg.engine import Engine
from sg.models import CNN, GPT
from sg.trees import tensors_in

METHODS = Path(__file__).parents[2] / "conf" / "method"
# The recurrent methods need models of their own, and so have tests of their own.
METHOD_FILES = sorted(
    path for path in METHODS.glob("*.yaml") if path.stem not in ("accumulate_bp", "recurrent", "two_networks")
)


def method_from(path):
    settings = yaml.safe_load(path.read_text())
    module, _, name = settings.pop("_target_").rpartition(".")
    return getattr(importlib.import_module(module), name)(**settings)


def plain(stages=3, width=6, extra=None):
    """`extra()` makes a module for the end of stage 1."""
    hidden = [nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(stages - 1)]
    if extra:
        hidden[1].append(extra())
    return [*hidden, nn.Linear(width, 3)]


def noisy(stages=3, width=6):
    hidden = [
        nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width), nn.ReLU(inplace=True), nn.Dropout(0.3))
        for _ in range(stages - 1)
    ]
    return [*hidden, nn.Linear(width, 3)]


def batches(count, size=8, width=6, short=()):
    generator = torch.Generator().manual_seed(1)
    sizes = [size - 3 if step in short else size for step in range(count)]
    return [
        (torch.randn(each, width, generator=generator), torch.randint(3, (each,), generator=generator))
        for each in sizes
    ]


class LastOutput(nn.Module):
    def forward(self, outputs_and_state):
        return outputs_and_state[0][:, -1]


class LSTMLayer(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


def lstm(width):
    last = nn.Sequential(nn.LSTM(width, width, batch_first=True), LastOutput(), nn.Linear(width, 3))
    return [LSTMLayer(4, width, batch_first=True), last]


def architecture(name, count, size, width):
    """A network of convolutions, of attention or of LSTMs, with its batches and the engine's options."""
    generator = torch.Generator().manual_seed(1)
    classes = partial(torch.randint, 3, generator=generator)
    if name == "gpt":
        network = partial(GPT, (size,), 3, blocks=1, width=width, heads=2, dropout=0.1)
        data = [(classes((size, size)), classes((size, size))) for _ in range(count)]
        return network, data, {"after": ["embed", "block1"]}
    # Maps of 7 x 7 do not divide into the critic's 4 x 4 cells.
    shape = (1, 14, 14) if name == "cnn" else (5, 4)
    data = [(torch.randn(size, *shape, generator=generator), classes((size,))) for _ in range(count)]
    if name == "cnn":
        return partial(CNN, shape, 3, channels=width), data, {"after": ["layer1", "layer2"]}
    return partial(lstm, width), data, {}


ARCHITECTURES = ["cnn", "gpt", "lstm"]


def assert_architecture_replays_and_resumes(make_executor, name, count, size, width, **options):
    """Every stage is captured, and both a whole run and one resumed half way give the serial result."""
    network, data, own = architecture(name, count, size, width)
    reference, engine, resumed = (
        build(each, network, data, **own, **options) for each in ("serial", make_executor(), make_executor())
    )
    half = count // 2
    assert train(engine, data[:half]) == train(reference, data[:half])
    resumed.load_state_dict(copy.deepcopy(engine.state_dict()))
    expected = train(reference, data[half:])
    for each in (engine, resumed):
        assert train(each, data[half:]) == expected
        assert_same_state(each, reference)
    assert engine.executor.describe()["eager"] == {}


def decaying(step):
    return 0.9**step


def build(executor, network, data, **options):
    torch.manual_seed(0)
    return Engine(network(), example=data[0], executor=executor, **{"lr_schedule": decaying, **options})


def train(engine, data, jobs=None):
    """Run the data in jobs of the given lengths, and join the metrics."""
    metrics, source = {}, iter(data)
    for steps in jobs or [len(data)]:
        for name, values in engine.run(source, steps).items():
            metrics.setdefault(name, []).extend(values)
    return metrics


def assert_same_state(engine, reference):
    """Weights, buffers, moments, memories and the messages in flight, bit for bit."""

    def tensors(each):
        state = each.state_dict()
        for stage in state["stages"]:
            stage["mailbox"] = sorted(stage["mailbox"].items(), key=lambda item: item[0])
        return [tensor.cpu() for tensor in tensors_in(state)]

    torch.testing.assert_close(tensors(engine), tensors(reference), rtol=0, atol=0)


def assert_serial_result(executor, network, data, jobs=None, **options):
    """Returns what the executor says of itself afterwards."""
    reference, engine = build("serial", network, data, **options), build(executor, network, data, **options)
    assert train(engine, data, jobs) == train(reference, data)
    assert_same_state(engine, reference)
    return executor.describe()


class ReadsOnHost(nn.Module):
    def forward(self, x):
        return x / (1 + x.abs().max().item())


class Counts(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * (1 if self.calls < 8 else 0.5)

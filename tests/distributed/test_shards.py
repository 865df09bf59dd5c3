"""A deferred model on three ranks, against the same model built plainly in one process."""

import os
import time
from functools import partial
from itertools import chain

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import sg
from sg import methods
from sg.engine.executors import Distributed
from sg.partition.deferral import is_placeholder
from sg.runs import RunFolder, compose, load_trained, run
from sg.trees import tensors_in
from tests.distributed.test_runs import TINY, results_in
from tests.networks import EVERY_METHOD, assert_same_weights, batches, network

DATA = batches(7)
EXACT = {"rtol": 0, "atol": 0}


def predicted(engine, inputs):
    torch.manual_seed(5)
    return tensors_in(engine.predict(inputs)), torch.rand(1)


def compare(rank, folder, build, data, method, **options):
    """Trains, reads and saves on ranks, and goes on from the folder in one process and on ranks again."""
    options = {"example": data[0], "kernels": "default", "delay": 2, **options}

    def engine_of(model, executor):
        return sg.Engine(model, method=method(), executor=executor, **options)

    serial = engine_of(build(), "serial")
    with engine_of(sg.deferred(build), Distributed()) as engine:
        assert engine.run(data[:3]) == serial.run(data[:3])
        x, y = data[0]
        if rank == 1:
            torch.testing.assert_close(predicted(engine, x), predicted(serial, x), **EXACT)
        engine.run(())
        assert engine.diagnose(x, y) == serial.diagnose(x, y)
        engine.save(folder)
        expected = serial.run(data[3:])
        for _ in range(2):
            assert engine.run(data[3:]) == expected
            torch.testing.assert_close(engine.state_dict()["model"], serial.model.state_dict(), **EXACT)
            engine.load(folder)
        held = [
            name
            for name, each in engine.model.named_parameters()
            if each.untyped_storage().nbytes() > 8 and each.ndim > 1
        ]
    assert [
        name for name, each in engine.model.named_parameters() if not each.is_meta and each.ndim > 1
    ] == held
    if rank == 0:
        resumed = engine_of(build(), "serial")
        resumed.load(folder)
        assert resumed.run(data[3:]) == expected
    return held


def on_a_sequential(rank, folder, name):
    return compare(rank, folder, partial(network, dropout=0.3), DATA, EVERY_METHOD[name])


@pytest.mark.parametrize("name", ["dni-critic", "error-feedback", "unlocked"])
def test_each_matrix_is_on_one_rank_and_the_result_is_the_serial_one(trio, tmp_path, name):
    held = trio.call(on_a_sequential, tmp_path, name)
    assert all(held) and list(chain(*held)) == ["0.0.weight", "1.0.weight", "2.0.weight", "3.weight"]


class OwnForward(nn.Module):
    """With a skip, a tied readout over a large vocabulary, a bare weight and noise in eval mode too."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(1100, 8)
        self.blocks = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))
        self.mixer = nn.Parameter(torch.randn(8, 8) / 3)
        self.norm, self.head = nn.LayerNorm(8), nn.Linear(8, 1100, bias=False)
        self.head.weight = self.table.weight

    def forward(self, tokens):
        x = first = self.table(tokens)
        for block in self.blocks:
            x = x + block(x).tanh() + torch.randn_like(x) / 10
        return self.head(self.norm(x @ self.mixer + first))


def on_own_forward(rank, folder, method, tied):
    data = [
        tuple(each) for each in torch.randint(1100, (5, 2, 3, 4), generator=torch.Generator().manual_seed(0))
    ]
    return compare(
        rank, folder, OwnForward, data, method, after=["blocks.0", "blocks.1"], tied=tied, codec="int8"
    )


@pytest.mark.parametrize(
    ("method", "tied", "readout"),
    [
        (methods.Backprop, "refuse", "table.weight"),
        (methods.DNI, "untie", "head.weight"),
        (methods.Local, "freeze", "table.weight"),
    ],
)
def test_a_model_with_its_own_forward_and_a_tied_readout(trio, tmp_path, method, tied, readout):
    assert list(map(set, trio.call(on_own_forward, tmp_path, method, tied))) == [
        {"table.weight", "blocks.0.weight"},
        {"blocks.1.weight"},
        {"blocks.2.weight", "mixer", readout},
    ]


def on_pretrained(rank, folder):
    from transformers import AutoModelForCausalLM

    build = partial(AutoModelForCausalLM.from_pretrained, folder / "pretrained", use_cache=False)
    data = [
        tuple(each) for each in torch.randint(20, (5, 2, 3, 4), generator=torch.Generator().manual_seed(0))
    ]
    return compare(
        rank, folder / "state", build, data, methods.Corrected, after=["model.layers.0", "model.layers.1"]
    )


def test_a_pretrained_llama(trio, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 20, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=3, **sizes))
    model.save_pretrained(tmp_path / "pretrained")
    _, middle, _ = trio.call(on_pretrained, tmp_path)
    assert len(middle) == 7 and all(name.startswith("model.layers.1.") for name in middle)


def asking_for_the_whole(rank):
    serial, x = sg.Engine(network(), example=DATA[0], executor="serial"), DATA[0][0]
    serial.run(DATA[:2])
    with sg.Engine(sg.deferred(network), example=DATA[0], executor=Distributed()) as engine:
        engine.load_state_dict({} if rank else serial.state_dict())
        assert engine.run(DATA[2:4]) == serial.run(DATA[2:4])
        with engine.evaluating():
            assert_same_weights(engine.model, serial.model, exact=True)
            assert engine.predict(x).equal(serial.predict(x))
        assert any(map(is_placeholder, engine.model.parameters()))
        with pytest.raises((sg.StageError, RuntimeError), match="shapes cannot be multiplied"):
            engine.predict(x[:, :2])
        assert engine.run(DATA[4:]) == serial.run(DATA[4:])


def test_the_whole_model_is_gathered_only_while_it_is_asked_for(trio):
    trio.call(asking_for_the_whole)


class Anchored(torch.optim.Optimizer):
    """Copies the first weights as it is made, as Lookahead does."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})
        for weight in self.param_groups[0]["params"]:
            self.state[weight]["first"] = weight.detach().clone()

    @torch.no_grad()
    def step(self):
        for weight, state in self.state.items():
            weight.sub_(weight.grad, alpha=0.1).lerp_(state["first"], 0.5)


def with_an_anchor(rank):
    options = {"example": DATA[0], "optimizer": Anchored, "method": methods.Backprop()}
    with sg.Engine(sg.deferred(network), executor=Distributed(), **options) as engine:
        assert engine.run(DATA[:3]) == sg.Engine(network(), executor="serial", **options).run(DATA[:3])


def test_an_optimiser_is_made_from_the_true_weights(trio):
    trio.call(with_an_anchor)


class Centred(nn.Module):
    decay = 1.0

    def get_extra_state(self):
        return self.decay

    def set_extra_state(self, state):
        self.decay = state

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(4, dtype=torch.float64), persistent=False)

    def forward(self, x):
        if self.training:
            self.mean.lerp_(x.detach().mean(0), 0.5)
            self.decay *= 0.9
        return (x - self.mean) * self.decay


class WithOtherState(nn.Module):
    scale = 1.0

    def get_extra_state(self):
        return self.scale

    def set_extra_state(self, state):
        self.scale = state

    def __init__(self):
        super().__init__()
        self.layers, self.centred = network(3), Centred()

    def forward(self, x):
        return self.centred(self.layers(x)) * self.scale


def with_other_state(rank, folder):
    options = {"example": DATA[0], "method": methods.Backprop(), "after": ["layers.0", "layers.1"]}
    serial, x = sg.Engine(WithOtherState(), executor="serial", **options), DATA[0][0]
    with sg.Engine(sg.deferred(WithOtherState), executor=Distributed(), **options) as engine:
        serial.model.scale = engine.model.scale = 2.0
        assert engine.run(DATA[:2]) == serial.run(DATA[:2])
        time.sleep(0.1 * rank)
        with engine.evaluating():
            engine.executor.all_gather("compare scores")  # the first to come must still answer the last
            assert engine.model(x).equal(serial.predict(x))
        engine.save(folder)
        engine.model.scale = 1.0
        engine.load(folder)
        assert engine.run(DATA[2:4]) == serial.run(DATA[2:4])


def test_state_outside_the_weights_is_gathered_and_loaded_where_it_is_read(trio, tmp_path):
    trio.call(with_other_state, tmp_path)


def with_wrong_paths(rank, folder):
    serial = sg.Engine(network(), example=DATA[0], executor="serial")
    with sg.Engine(network(), example=DATA[0], executor=Distributed()) as engine:
        time.sleep(0.1 * rank)
        with pytest.raises(sg.UsageError, match=r"has no index\.pt"):
            engine.load(folder / "absent")
        assert engine.run(DATA[:2]) == serial.run(DATA[:2])
        with pytest.raises(sg.StageError if rank else OSError):
            engine.save(folder / "file/state")
        engine.save(folder / "state")
    assert_same_weights(engine.model, serial.model, exact=True)


def test_a_wrong_path_fails_on_every_rank_and_the_engine_goes_on(trio, tmp_path):
    (tmp_path / "file").touch()
    trio.call(with_wrong_paths, tmp_path)


def training(rank, root, steps, *overrides):
    """Each rank works in a folder of its own, as on hosts that share no files."""
    (root / str(rank)).mkdir(exist_ok=True)
    os.chdir(root / str(rank))
    settings = [*TINY, "lr_schedule.horizon=40", "train.select_by=max:val_loss", f"train.steps={steps}"]
    return run(compose([*settings, "out_dir=run", *overrides]), progress=False, plot=False)


def test_a_run_moves_between_shards_and_one_process_with_no_shared_files(trio, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sharded, folder = ("executor=distributed", "train.shard=true"), tmp_path / "0/run"
    training("whole", tmp_path, 40, "executor=serial")
    training(0, tmp_path, 10, "executor=serial")
    (folder / "checkpoints/step-10-copy").mkdir()
    trio.call(training, tmp_path, 20, *sharded)
    assert (folder / "checkpoints/step-10-copy").exists()
    summary, *_ = trio.call(training, tmp_path, 30, *sharded)
    assert summary["engine"]["executor"]["sharded"] and not list((tmp_path / "1").iterdir())
    assert load_trained(folder).model.training is False
    (shard,) = (folder / "checkpoints/step-30").glob("stage-0-*")
    assert any(
        name.startswith("model.") for name in dcp.FileSystemReader(shard).read_metadata().state_dict_metadata
    )
    (shard / "__0_0.distcp").write_bytes(b"damaged")
    training(0, tmp_path, 40, "executor=serial")
    assert (folder / "checkpoints/step-30.damaged").exists() and 40 in RunFolder(folder).checkpoints()
    (weights, rows), (expected_weights, expected_rows) = map(results_in, (folder, tmp_path / "whole/run"))
    assert weights == expected_weights and rows[-1] == expected_rows[-1]
    assert next(each for each in rows if each["step"] == 20) in expected_rows

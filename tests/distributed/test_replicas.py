"""Two pipelines of two ranks."""

import os
import signal
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sg
from sg import methods
from sg.engine import shard_files
from sg.engine.executors import Distributed
from sg.runs import RunFolder, compose, run
from tests.distributed.ranks import started
from tests.distributed.test_runs import TINY, results_in
from tests.networks import assert_same_weights, batches, engine_for, network

DATA = batches(8)
METHODS = {
    "dni": methods.DNI,
    "dni-linear": partial(methods.DNI, "linear"),
    "local": methods.Local,
    "delayed": partial(methods.Delayed, compensation="error_feedback"),
    "corrected": partial(methods.Corrected, learn_scale=False, damping=False),
}


@pytest.fixture(scope="module")
def quartet():
    with started(4) as ranks:
        yield ranks


def without_batch_statistics():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 4)).double()


def against_a_plain_loop(rank):
    plain = without_batch_statistics()
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.5)
    for first, second in zip(DATA[::2], DATA[1::2], strict=True):
        optimizer.zero_grad()
        for x, y in (first, second):
            (F.cross_entropy(plain(x), y) / 2).backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 0.2)
        optimizer.step()
    options = {"optimizer": partial(torch.optim.SGD, lr=0.5), "clip": 0.2, "accumulate": 2}
    model, executor = without_batch_statistics(), Distributed(replicas=2)
    with engine_for(model, DATA, methods.Backprop(), executor=executor, **options) as engine:
        with pytest.raises((sg.UsageError, sg.StageError), match="a multiple of 2"):
            engine.run([DATA[0], (DATA[1][0][:3], DATA[1][1][:3])])
        engine.run(() if rank else DATA[1:])
    assert_same_weights(engine.model, plain)


def test_backprop_with_clipping_and_accumulation_equals_a_plain_loop(quartet):
    quartet.call(against_a_plain_loop)


def against_one_pipeline(rank, name):
    options = {
        "example": DATA[0],
        "method": METHODS[name](),
        "after": ["1"],
        "delay": 2,
        "kernels": "default",
    }
    joined = sg.Engine(without_batch_statistics(), executor="serial", **options)
    with sg.Engine(
        sg.deferred(without_batch_statistics), executor=Distributed(replicas=2), **options
    ) as engine:
        assert engine.run(DATA)["loss"] == pytest.approx(joined.run(DATA)["loss"], rel=1e-9)
        with engine.evaluating():
            assert_same_weights(engine.model, joined.model)


@pytest.mark.parametrize("name", METHODS)
def test_replicas_equal_one_pipeline_on_the_joined_batch(quartet, name):
    quartet.call(against_one_pipeline, name)


def going_on_from_a_state(rank):
    with engine_for(network(dropout=0.3), DATA, executor=Distributed(replicas=2), delay=2) as engine:
        engine.run(DATA[:4])
        state = {} if rank else sg.trees.map_tensors(torch.clone, engine.state_dict())
        expected = engine.run(DATA[4:])
        engine.load_state_dict(state)
        assert engine.run(DATA[4:]) == expected
    if rank == 0:
        with pytest.raises(sg.UsageError, match="'replicas': 2"):
            engine_for(network(), DATA, delay=2).load_state_dict(state)
    return [each.tolist() for each in engine.model.parameters()]


def test_a_state_holds_each_replicas_statistics_and_messages(quartet):
    first, *others = quartet.call(going_on_from_a_state)
    assert others == [first] * 3


class Centred(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.register_buffer("mean", torch.zeros(width), persistent=False)

    def forward(self, x):
        if self.training:
            self.mean.lerp_(x.detach().mean(0), 0.5)
        return x - self.mean


def with_running_means(width, dropout):
    """Each replica has its own, in the model's state and outside it."""
    hidden = nn.Linear(64, width), nn.BatchNorm1d(width), Centred(width), nn.Tanh(), nn.Dropout(dropout)
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(width, 10), Centred(10))


RUN = [*TINY, f"model._target_={__name__}.with_running_means", "injection.stages=2"]


def training(rank, folder, dies=False):
    write, written = shard_files.write_tensors, []

    def write_and_die(*arguments):
        written.append(write(*arguments))
        return written[-1] if len(written) < 2 else os.kill(os.getpid(), signal.SIGKILL)

    if dies and rank == 3:
        shard_files.write_tensors = write_and_die
    settings = "executor=distributed", "executor.replicas=2", "train.steps=20"
    return run(compose([*RUN, *settings, f"out_dir={folder}"]), progress=False, plot=False)


def test_a_rank_killed_during_a_checkpoint_is_named_and_the_run_resumes_exactly(quartet, tmp_path):
    with started(4) as doomed:
        for error in doomed.outcomes(training, tmp_path / "run", True, of=[0, 1, 2]):
            assert isinstance(error, ConnectionError) and "rank 3 broke" in str(error)
    assert list(RunFolder(tmp_path / "run").checkpoints()) == [10]
    assert list((tmp_path / "run/checkpoints/step-20").glob("stage-1-replica-1-*"))
    for name in ("run", "whole"):
        quartet.call(training, tmp_path / name)
    assert results_in(tmp_path / "run") == results_in(tmp_path / "whole")
    with pytest.raises(sg.UsageError, match=r"executor\.replicas: the run has 2"):
        run(compose([*RUN, "train.steps=30", f"out_dir={tmp_path / 'run'}"]))

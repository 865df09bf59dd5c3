"""Which GPU a rank and its threads use, with torch.cuda's device calls stood in for."""

import threading
from types import SimpleNamespace

import pytest
import torch

from sg.engine.executors.distributed.nccl_transport import NcclTransport
from sg.engine.executors.distributed.rank_runner import RankRunner
from sg.engine.executors.distributed.statistics import Meter
from sg.engine.job import Tick
from sg.errors import UsageError
from sg.runs.ranks import _own_gpu
from sg.stages.schedule import Op, Task

GPU = torch.device("cuda", 1)


@pytest.fixture
def device_of_thread(monkeypatch):
    devices = {}
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: None)
    monkeypatch.setattr(
        torch.cuda, "set_device", lambda device: devices.update({threading.current_thread().name: device})
    )
    return devices


def lone_rank():
    return SimpleNamespace(rank=0, handlers={}, error=None, post=lambda *_: None, fail=lambda error: None)


def test_the_transfer_thread_uses_the_ranks_gpu(device_of_thread):
    NcclTransport(lone_rank(), SimpleNamespace(shutdown=lambda: None), GPU).close()
    assert list(device_of_thread.values()) == [GPU] and "MainThread" not in device_of_thread


def test_the_stages_thread_uses_the_ranks_gpu(device_of_thread):
    seen = []
    job = SimpleNamespace(
        workers=[SimpleNamespace(stage=SimpleNamespace(part=SimpleNamespace(device=GPU)))],
        mailbox={},
        first_step=0,
        overlap=SimpleNamespace(after_stages=lambda: None),
        take=lambda task: [],
        perform=lambda *_: seen.append(device_of_thread.get(threading.current_thread().name)) or {},
        require_finite_weights=lambda *_: None,
    )
    runner = RankRunner(job, lone_rank(), [[0]], None, Meter())
    with runner.working():
        runner.begin(Tick({}, [Task(Op(0, "train"), 0)]))
        runner.finish()
    assert seen == [GPU]


def test_a_rank_without_a_gpu_of_its_own_is_told_what_to_do(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert _own_gpu() == "cuda:1"
    monkeypatch.setenv("LOCAL_RANK", "2")
    with pytest.raises(UsageError, match="device=cpu, or start it with --nproc-per-node=2"):
        _own_gpu()

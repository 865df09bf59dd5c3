from dataclasses import replace
from functools import cache

import pytest

from sg.runs import compose, run

TINY = (
    "device=cpu",
    "executor=serial",
    "model.layers=3",
    "model.width=16",
    "model.dropout=0.1",
    "predictor=linear",
    "train.steps=24",
    "train.batch_size=32",
    "train.kernels=default",
    "train.log_every=5",
    "train.eval_every=10",
    "train.diagnose_every=10",
    "train.checkpoint_every=8",
)


@cache
def tiny_config(*overrides):
    return compose([*TINY, *overrides])


@pytest.fixture(scope="session")
def tiny():
    return list(TINY)


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Runs a tiny network in tmp_path/NAME. The plot would take longer than the training."""
    monkeypatch.setattr("sg.runs.lifecycle.plot_curves", lambda rows, path: None)

    def train(*overrides, name="run"):
        return run(replace(tiny_config(*overrides), out_dir=str(tmp_path / name)), progress=False)

    return train


@pytest.fixture
def user_conf(tmp_path):
    """Writes a file of the user's config folder, and returns the folder."""

    def write(name, content):
        path = tmp_path / "conf" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / "conf"

    return write

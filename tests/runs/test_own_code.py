import pytest
import torch.nn.functional as F
from torch import nn

from sg.errors import UsageError
from sg.runs import compose, load_trained, run
from tests.runs import own_code

SETTINGS = [
    "device=cpu",
    "model._target_=tests.runs.own_code.network",
    "loss=tests.runs.own_code.loss",
    "injection.after=['2']",
    "optim.lr=0.02",
    "lr_schedule.kind=constant",
    "train.batch_size=16",
    "train.kernels=default",
    "train.eval_every=4",
]


def trained(folder, steps, *overrides, executor="serial"):
    words = [*SETTINGS, f"executor={executor}", f"train.steps={steps}", f"out_dir={folder}", *overrides]
    return run(compose(words), progress=False, plot=False)


@pytest.mark.parametrize("select_by", ["null", "max:val_loss"])
def test_python_state_and_generators_resume_and_load(tmp_path, select_by):
    settings = "model.kind=stateful", f"train.select_by={select_by}"
    trained(tmp_path / "run", 8, *settings)
    resumed, whole = (trained(tmp_path / name, 16, *settings) for name in ("run", "whole"))
    for key in ("weights_sha256", "test_loss", "train_loss"):
        assert resumed[key] == whole[key]
    model, data = load_trained(tmp_path / "run")
    assert F.cross_entropy(model(data.test.x), data.test.y).item() == pytest.approx(whole["test_loss"])


@pytest.mark.parametrize(("name", "value"), [("ACTIVATION", nn.GELU), ("DROPOUT", 0.3), ("SMOOTHING", 0.1)])
def test_an_edit_is_refused_until_it_is_undone(tmp_path, monkeypatch, name, value):
    trained(tmp_path, 8)
    with monkeypatch.context() as patch:
        patch.setattr(own_code, name, value)
        with pytest.raises(UsageError, match="other code"):
            trained(tmp_path, 12)
    assert trained(tmp_path, 12)["steps"] == 12


def test_hidden_state_is_refused(tmp_path):
    trained(tmp_path, 8, "model.kind=hidden")
    with pytest.raises(UsageError, match="hidden state"):
        trained(tmp_path, 12, "model.kind=hidden")


def test_another_processor_may_round_but_not_compute_otherwise(tmp_path, monkeypatch):
    trained(tmp_path, 8)
    monkeypatch.setattr("sg.runs.behaviour.arithmetic", lambda device: "another")
    monkeypatch.setattr(own_code, "SCALE", 1.2)
    for use in (lambda: load_trained(tmp_path), lambda: trained(tmp_path, 12)):
        with pytest.raises(UsageError, match="output"):
            use()
    monkeypatch.setattr(own_code, "SCALE", 1.001)
    load_trained(tmp_path)
    assert trained(tmp_path, 12)["steps"] == 12

import json
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from sg.engine import Engine
from sg.errors import StageError, UsageError
from sg.runs import Interrupted, RunFolder
from sg.runs.config.files import BUILT_IN
from sg.runs.evaluation import Evaluator
from sg.runs.folder import new_folder

NEEDS = {
    "accumulate_bp": ("model=rnn", "~model.dropout", "model.layers=1", "model.width=4", "injection.after=[]"),
    "recurrent": ("model=rnn", "~model.dropout", "model.layers=1", "injection.after=[]", "predictor=auto"),
    "two_networks": (
        "data=mnist_streams",
        "model=two_rates",
        "~model.dropout",
        "~model.layers",
        "injection.after=[fast]",
    ),
}


def outcome(summary):
    rows = RunFolder(summary["out_dir"]).metrics()
    timeless = [{key: row[key] for key in row if not key.endswith("_seconds")} for row in rows]
    return summary["weights_sha256"], summary["test_loss"], timeless


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def interrupt(train, monkeypatch):
    """Starts the run, and sends this process a signal once `step` steps are done."""

    def interrupt(step, *overrides, number=signal.SIGTERM):
        real_run = Engine.run

        def run(engine, batches, steps, stop):
            reported = real_run(engine, batches, min(steps, step - engine.step), stop=stop)
            if engine.step == step:
                signal.raise_signal(number)
            return reported

        with monkeypatch.context() as patch, pytest.raises(Interrupted) as raised:
            patch.setattr(Engine, "run", run)
            train(*overrides)
        assert raised.value.signal_number == number

    return interrupt


@pytest.mark.parametrize(("step", "number"), [(3, signal.SIGINT), (10, signal.SIGTERM), (24, signal.SIGTERM)])
def test_a_signal_saves_and_another_executor_resumes(train, interrupt, tmp_path, step, number):
    handler = signal.getsignal(number)
    interrupt(step, number=number)
    summary = RunFolder(tmp_path / "run").summary()
    assert (summary["status"], summary["steps"]) == ("interrupted", step)
    assert signal.getsignal(number) is handler
    resumed = train("executor=threads", "train.checkpoint_every=3", "data.root=elsewhere")
    assert outcome(resumed) == outcome(train(name="whole"))
    assert [row["step"] for row in outcome(resumed)[2]] == [5, 10, 15, 20, 24]


@pytest.mark.parametrize("method", sorted(file.stem for file in (BUILT_IN / "method").glob("*.yaml")))
def test_every_method_resumes_with_messages_in_flight(train, interrupt, method, request):
    if method == "two_networks":
        request.getfixturevalue("data_root")
    settings = (f"method={method}", "schedule.delay=4", *NEEDS.get(method, ()))
    interrupt(13, *settings)
    assert outcome(train(*settings)) == outcome(train(*settings, name="whole"))


def test_a_signal_during_validation_leaves_no_partial_score(train, monkeypatch):
    evaluate = Evaluator.__call__

    def signalled(*arguments):
        signal.raise_signal(signal.SIGTERM)
        return evaluate(*arguments)

    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(Evaluator, "__call__", signalled)
        train()
    assert outcome(train()) == outcome(train(name="whole"))


def test_a_finished_run_is_left_alone(train, tmp_path):
    first = train()
    before = contents(tmp_path)
    assert train("executor=threads") == first
    assert contents(tmp_path) == before


def test_an_extension_keeps_the_horizon_and_the_earlier_result(train, tmp_path, caplog):
    caplog.set_level("INFO")
    first = train()
    extended = train("train.steps=50")
    assert "horizon of 24 steps" in caplog.text
    assert outcome(extended) == outcome(train("train.steps=50", "lr_schedule.horizon=24", name="whole"))
    assert json.loads((tmp_path / "run/summary-24.json").read_text()) == first
    saved = {path.name for path in (tmp_path / "run/checkpoints").iterdir()}
    assert saved >= {f"step-{step}.pt" for step in (24, 48, 50, first["best_step"], extended["best_step"])}
    assert len(saved) <= 6


def test_other_settings_are_refused_with_their_keys(train, tmp_path):
    train()
    before = contents(tmp_path)
    with pytest.raises(UsageError) as raised:
        train("seed=1", "optim.lr=0.5", "train.steps=20", "data.val_size=9", "train.checkpoint_every=2")
    keys = [line.split(":")[0].strip() for line in str(raised.value).splitlines()[1:]]
    assert sorted(keys) == ["data.val_size", "optim.lr", "seed", "train.steps"]
    assert contents(tmp_path) == before


def test_the_chosen_kernels_are_reused(train, interrupt, tmp_path):
    interrupt(5)
    train("train.kernels=auto")
    assert RunFolder(tmp_path / "run").record()["config"]["train"]["kernels"] == "default"


def test_data_may_move_but_not_change(train, tmp_path):
    x, y = np.random.default_rng(0).normal(size=(99, 4)).astype("f"), np.arange(99) % 3
    for name, labels in [("a", y), ("moved", y), ("changed", y[::-1])]:
        np.savez(tmp_path / name, x=x, y=labels)
    first = train("data=npz", f"data.path='{tmp_path}/a.npz'")
    assert train("data=npz", f"data.path='{tmp_path}/moved.npz'") == first
    with pytest.raises(UsageError, match="other data"):
        train("data=npz", f"data.path='{tmp_path}/changed.npz'")


def flip_a_weight(path):
    weight = next(iter(torch.load(path, weights_only=True)["engine"]["model"].values()))
    content = bytearray(path.read_bytes())
    content[content.index(weight.numpy().tobytes()) + 2] ^= 0x10
    path.write_bytes(content)


@pytest.mark.parametrize("damage", [flip_a_weight, lambda path: os.truncate(path, 1000)])
def test_a_damaged_checkpoint_costs_only_the_steps_since_the_one_before(
    train, interrupt, tmp_path, caplog, damage
):
    caplog.set_level("INFO")
    interrupt(19)
    damage(tmp_path / "run/checkpoints/step-19.pt")
    with (tmp_path / "run/metrics.jsonl").open("a") as file:
        file.write('{"step": 2')
    assert outcome(train()) == outcome(train(name="whole"))
    assert "Resuming from step 16" in caplog.text
    assert (tmp_path / "run/checkpoints/step-19.damaged").exists()


def test_a_newer_format_is_refused(train, interrupt, tmp_path):
    interrupt(3)
    path = tmp_path / "run/checkpoints/step-3.pt"
    torch.save(torch.load(path) | {"format": 99}, path)
    with pytest.raises(UsageError, match="format 99"):
        train()


def test_a_failed_write_keeps_the_last_checkpoint(train, interrupt, tmp_path):
    interrupt(3)
    before = contents(tmp_path / "run/checkpoints")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(next(iter(before.values()))) // 2, limits[1]))
    try:
        with pytest.raises(OSError, match=r"step-8\.pt"):
            train()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path / "run/checkpoints") == before
    assert outcome(train()) == outcome(train(name="whole"))


def test_divergence_stops_the_run_and_saves_no_ruined_weights(train, tmp_path):
    with pytest.raises(StageError, match="step"):
        train("optim=sgd", "optim.lr=1e12", "model.batch_norm=false", "train.checkpoint_every=1")
    assert RunFolder(tmp_path / "run").summary()["status"] == "failed"
    saved = list((tmp_path / "run/checkpoints").iterdir())
    assert saved
    for path in saved:
        assert all(value.isfinite().all() for value in torch.load(path)["engine"]["model"].values())


def test_a_folder_in_use_is_refused(train, tmp_path):
    with RunFolder(tmp_path / "run").claimed(), pytest.raises(UsageError, match="Another process"):
        train()


def test_files_that_are_not_a_runs_are_not_overwritten(train, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/config.yaml").write_text("mine")
    with pytest.raises(UsageError, match=r"overwrite its config\.yaml"):
        train()
    assert (tmp_path / "run/config.yaml").read_text() == "mine"


def test_folders_of_the_same_second_differ(tmp_path):
    assert len({new_folder(tmp_path) for _ in range(5)}) == 5


@pytest.mark.exhaustive
def test_random_kills():
    script = Path(__file__).parents[2] / "scripts/kill_test.py"
    done = subprocess.run(
        [sys.executable, script, "--kills", "3", "train.steps=100"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("3 kills")

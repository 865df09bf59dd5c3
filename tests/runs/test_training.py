import math
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from sg.data import digits
from sg.errors import UsageError
from sg.models import FCN, GPT
from sg.runs import RunFolder, commands, compose, run
from sg.runs.assembly import build_data


def final_weights(summary):
    path = Path(summary["out_dir"], "checkpoints", f"step-{summary['best_step']}.pt")
    return torch.load(path, weights_only=True)["engine"]["model"]


def test_the_quickstart_learns_and_leaves_a_whole_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "wandb", None)  # importing it would fail
    assert commands.train(["+experiment=quickstart", "train.trace=true"]) == 0
    (path,) = (tmp_path / "outputs").iterdir()
    summary, rows = RunFolder(path).summary(), RunFolder(path).metrics()
    assert (summary["status"], summary["steps"], summary["format"]) == ("finished", 500, 1)
    assert summary["test_error"] < 8
    assert summary["weights_sha256"] in capsys.readouterr().out
    assert summary["samples_per_second"] == pytest.approx(500 * 64 / summary["train_seconds"])
    assert [row["step"] for row in rows] == list(range(25, 501, 25))
    assert [row["lr_factor"] for row in rows] == pytest.approx([1] * 12 + [0.1] * 4 + [0.01] * 4)
    assert all(0 < row["train_seconds"] < row["wall_seconds"] for row in rows)
    assert max(row["cut/layer3/cosine"] for row in rows) > 0.3
    assert Image.open(path / "curves.png").width > 1000
    assert {"config.yaml", "trace.json", "timeline.png"} <= {file.name for file in path.iterdir()}


def test_the_test_scores_are_those_of_the_saved_model(train):
    summary = train()
    data = digits(val_size=150)
    model = FCN(data.input_shape, 10, layers=3, width=16, dropout=0.1).eval()
    model.load_state_dict(final_weights(summary))
    ((x, y),) = data.test.evaluation_batches(10_000)
    assert summary["test_error"] == pytest.approx(100 * (model(x).argmax(1) != y).float().mean().item())
    assert summary["test_loss"] == pytest.approx(F.cross_entropy(model(x), y).item())


def test_a_language_model_is_scored_in_bits_and_perplexity(tmp_path):
    (tmp_path / "text.txt").write_text("the quick brown fox jumps over the lazy dog\n" * 60)
    data = ["data=text", f"data.path='{tmp_path}/text.txt'", "data.context=8", f"out_dir='{tmp_path}/run'"]
    model = ["model=gpt", "model.blocks=2", "model.width=8", "model.heads=2"]
    config = compose([*data, *model, "train.steps=3", "train.batch_size=6", "device=cpu"])
    summary, text = run(config), build_data(config)
    gpt = GPT(text.input_shape, text.num_outputs, blocks=2, width=8, heads=2).eval()
    gpt.load_state_dict(final_weights(summary))
    ((x, y),) = text.test.evaluation_batches(10_000)
    nats = F.cross_entropy(gpt(x).flatten(0, 1), y.flatten()).item()
    assert summary["test_loss"] == pytest.approx(nats)
    assert summary["test_perplexity"] == pytest.approx(math.exp(nats), rel=1e-5)
    assert summary["test_bits_per_character"] == pytest.approx(nats / math.log(2))


def test_regression_without_a_test_split(train, tmp_path):
    x = np.random.default_rng(0).normal(size=(200, 4)).astype("f")
    np.savez(tmp_path / "line", x=x, y=x[:, :2] * 2)
    summary = train("data=npz", f"data.path='{tmp_path}/line.npz'", "optim.lr=0.05", "loss=torch.nn.L1Loss")
    assert [key for key in summary if key.startswith(("val_", "test_"))] == ["val_loss"]
    assert summary["train_loss"] < RunFolder(tmp_path / "run").metrics()[0]["loss"]


def test_watching_a_run_does_not_change_it(train):
    quiet = train(
        "train.select_by=null",
        "train.eval_every=0",
        "train.diagnose_every=0",
        "train.log_every=100",
        name="quiet",
    )
    watched = train("train.select_by=null", "train.eval_every=1", "train.diagnose_every=1")
    assert quiet["weights_sha256"] == watched["weights_sha256"]
    losses = [row["loss"] for row in RunFolder(watched["out_dir"]).metrics()]
    assert quiet["train_loss"] == pytest.approx(np.mean(losses))
    assert train("seed=1", name="other")["weights_sha256"] != quiet["weights_sha256"]


def test_a_cuts_own_predictor_is_used(train):
    both = train("predictor_at.layer1=mlp", "predictor_at.layer2=mlp", name="both")["weights_sha256"]
    assert both == train("predictor=mlp", name="default")["weights_sha256"]
    assert both != train("predictor_at.layer1=mlp", name="one")["weights_sha256"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.batch_size=100000"], "the limit is"),
        (["injection.after=[layr1]"], "layer1"),
        (["predictor_at.layr1=mlp"], "layer1"),
        (["optim.lr=-1"], "'optim'"),
        (["device=gpu"], "Unknown device"),
        (["device=cuda:99"], "not available"),
        (["predictor=mlp", "predictor.hidden=1000000000000"], "Gi?B"),
    ],
)
def test_an_unusable_setting_is_refused_and_leaves_the_folder_free(train, overrides, message):
    with pytest.raises(UsageError, match=message):
        train(*overrides)
    assert train()["status"] == "finished"


def test_parameters_are_counted_against_the_memory(train, monkeypatch):
    memory = SimpleNamespace(total=25_000)  # enough for the tiny model, but not with its predictors
    monkeypatch.setattr("sg.runs.assembly.psutil", SimpleNamespace(virtual_memory=lambda: memory))
    assert train("method=backprop", name="alone")["status"] == "finished"
    with pytest.raises(UsageError, match="too large to train"):
        train()


def test_multirun_gives_each_job_a_folder_and_checks_all_first(tiny, tmp_path, capsys):
    sweep = [*tiny, f"out_dir='{tmp_path}'", "-m", "train.diagnose_every=0", "hydra/hydra_logging=none"]
    assert commands.train([*sweep, "schedule.delay=0,-1"]) == 2
    assert "schedule.delay must be" in capsys.readouterr().err
    assert not (tmp_path / "0").exists()
    assert commands.train([*sweep, "seed=3,4"]) == 0
    folders = [RunFolder(tmp_path / job) for job in "01"]
    assert [folder.record()["config"]["seed"] for folder in folders] == [3, 4]
    assert [folder.summary()["status"] for folder in folders] == ["finished"] * 2


def test_the_table_of_cuts(capsys):
    assert commands.cuts(["model.width=24", "train.batch_size=5"]) == 0
    assert re.search(r"^layer2 +5x24 +\d+\.\d%$", capsys.readouterr().out, re.MULTILINE)


def test_the_documented_example_of_own_parts(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/runs.md").read_text()
    for name, content in re.findall(r"^`(\S+)`:\n\n```\w+\n(.*?)```", page, re.MULTILINE | re.DOTALL):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # as python -m does
    assert commands.train(re.search(r"python -m sg.train (-cd .*)", page)[1].split()) == 0
    summary = RunFolder("runs/mine").summary()
    assert 100 - summary["test_top3"] < summary["test_error"] < 20
    assert summary["test_loss"] > 0.5  # the least that the smoothed loss can be
    assert RunFolder("runs/mine").record()["config"]["predictor"]["_target_"].startswith("my_parts.")


def test_a_free_run_records_an_order_that_serial_replays(train):
    free = train("schedule.free_running=true", "schedule.delay=4", "executor=threads", name="free")
    replayed = train(f"schedule.replay={free['out_dir']}", "schedule.delay=4", name="replayed")
    assert len(RunFolder(free["out_dir"]).order()) == 24
    assert replayed["weights_sha256"] == free["weights_sha256"]

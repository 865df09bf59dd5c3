import pytest
import torch.nn.functional as F

from sg.errors import UsageError
from sg.runs import RunFolder, load_trained

# The rate is so high that the validation loss rises and falls.
NOISY = ("optim.lr=0.3", "lr_schedule.kind=constant", "train.eval_every=2", "train.select_by=val_loss")
WORST = ("train.select_by=max:val_loss", "train.eval_every=2", "optim.lr=0.01")


class Killed(Exception):
    pass


def result(summary):
    return {key: summary[key] for key in ("steps", "best_step", "val_loss", "test_loss", "weights_sha256")}


def validations(summary):
    return {
        row["step"]: row["val_loss"] for row in RunFolder(summary["out_dir"]).metrics() if "val_loss" in row
    }


def test_the_best_step_is_scored_and_loaded(train):
    summary = train(*NOISY, "train.steps=40")
    losses = validations(summary)
    best = min(losses, key=losses.get)
    assert summary["best_step"] == best < 40 and summary["val_loss"] == losses[best]
    shorter = train(*NOISY, "train.select_by=null", f"train.steps={best}", name="shorter")
    assert (summary["weights_sha256"], summary["test_loss"]) == (
        shorter["weights_sha256"],
        shorter["test_loss"],
    )
    model, data = load_trained(summary["out_dir"])
    assert F.cross_entropy(model(data.test.x), data.test.y).item() == pytest.approx(summary["test_loss"])


@pytest.mark.parametrize("killed_at", [2, 6, 8])
def test_patience_stops_at_the_same_step_after_a_kill(train, monkeypatch, killed_at):
    settings, append = (*WORST, "train.patience=3", "train.checkpoint_every=3"), RunFolder.append_metrics

    def append_and_die(folder, row):
        append(folder, row)
        if row["step"] == killed_at:
            raise Killed

    whole = train(*settings, name="whole")
    assert (whole["status"], whole["steps"], whole["best_step"]) == ("finished", 8, 2)
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(RunFolder, "append_metrics", append_and_die)
        train(*settings)
    resumed = train(*settings)
    assert result(resumed) == result(whole)
    assert train(*settings, "train.steps=99") == resumed


def test_an_extension_forgets_the_validation_at_the_earlier_end(train):
    settings = (*WORST, "train.eval_every=10", "lr_schedule.horizon=24")
    assert train(*settings, "train.steps=3")["best_step"] == 3
    assert result(train(*settings)) == result(train(*settings, name="whole"))


def test_the_interval_is_fixed_only_when_it_decides_the_result(train):
    train()
    with pytest.raises(UsageError, match=r"train\.eval_every"):
        train("train.eval_every=3", "train.steps=30")
    train("train.select_by=null", name="last")
    assert train("train.select_by=null", "train.eval_every=3", "train.steps=30", name="last")["steps"] == 30


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("train.patience=2 train.eval_every=0", "eval_every"),
        ("train.patience=2 data.val_size=0", "validation data"),
        ("train.select_by=val_perplexity", "val_error"),
        ("metrics.mine=sg.losses.default_loss train.select_by=val_mine", "max:val_mine"),
    ],
)
def test_a_selection_that_cannot_work_is_refused(train, settings, message):
    with pytest.raises(UsageError, match=message):
        train(*settings.split())


def test_a_mistyped_extension_can_be_undone_and_taken_up_again(train, monkeypatch, tmp_path):
    first, folder, append = train(), RunFolder(tmp_path / "run"), RunFolder.append_metrics
    rows = folder.metrics()

    def append_until_killed(folder, row):
        if row["step"] > 50:
            raise Killed
        append(folder, row)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(RunFolder, "append_metrics", append_until_killed)
        train("train.steps=4000000")
    model, data = load_trained(folder.path)
    assert F.cross_entropy(model(data.test.x), data.test.y).item() == pytest.approx(first["test_loss"])
    nearer_end = train("train.steps=60")
    assert (train(), folder.summary(), folder.metrics()) == (first, first, rows)
    with pytest.raises(UsageError, match="24, or at least 60"):
        train("train.steps=30")
    assert train("train.steps=60") == nearer_end
    train()
    whole = train("train.steps=70", "lr_schedule.horizon=24", name="whole")
    extended = train("train.steps=70")
    assert (result(extended), validations(extended)) == (result(whole), validations(whole))

import pytest

from tests.runs.test_own_code import trained

KEYS = ("steps", "best_step", "weights_sha256", "val_loss", "test_loss", "train_loss")


def on_rank(rank, folder, steps, settings):
    return trained(folder, steps, *settings, executor="distributed")


@pytest.mark.parametrize("choice", ["train.select_by=max:val_loss", "train.select_by=val_loss"])
@pytest.mark.sampled("choice")
def test_ranks_select_stop_and_resume_with_python_state(pair, tmp_path, choice):
    settings = "model.kind=annealed", "train.patience=3", choice
    pair.call(on_rank, tmp_path / "run", 8, settings)
    summary, _ = pair.call(on_rank, tmp_path / "run", 24, settings)
    whole, _ = pair.call(on_rank, tmp_path / "whole", 24, settings)
    assert [summary[key] for key in KEYS] == [whole[key] for key in KEYS]
    assert summary["stopped_early"] == ("max" in choice)

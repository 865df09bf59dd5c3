import pytest
import torch
import torch.nn.functional as F

from sg.data import digits, hyperplane
from sg.errors import UsageError
from sg.runs import RunFolder, load_trained


def test_the_loaded_model_has_the_last_finishs_test_loss(train):
    train()
    summary = train("train.steps=30")
    state = torch.get_rng_state()
    model, data = load_trained(summary["out_dir"])
    assert torch.equal(state, torch.get_rng_state())
    assert F.cross_entropy(model(data.test.x), data.test.y).item() == pytest.approx(summary["test_loss"])


def test_only_the_runs_own_data_is_accepted(train):
    path, data = train()["out_dir"], digits()
    assert load_trained(path, data).data is data
    with pytest.raises(UsageError, match="other data"):
        load_trained(path, hyperplane())


def test_an_unfinished_run_is_refused(train, tmp_path):
    summary = train()
    RunFolder(summary["out_dir"]).write_summary(summary | {"status": "interrupted"})
    for path in (summary["out_dir"], tmp_path / "absent"):
        with pytest.raises(UsageError, match="no finished run"):
            load_trained(path)


def test_a_damaged_checkpoint_is_refused_and_left_in_place(train, tmp_path):
    path = train("train.select_by=null")["out_dir"]
    weight = load_trained(path).model.head[0].weight.detach().numpy().tobytes()
    file = tmp_path / "run/checkpoints/step-24.pt"
    intact = file.read_bytes()
    for content in (intact.replace(weight, bytes(len(weight))), intact[:100]):
        file.write_bytes(content)
        with pytest.raises(UsageError, match="damaged"):
            load_trained(path)
        assert file.read_bytes() == content

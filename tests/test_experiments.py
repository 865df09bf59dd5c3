"""A few steps of every named experiment and of every sweep's variants."""

from pathlib import Path

import pytest
from omegaconf import OmegaConf

from sg.runs import compose, run

PROJECT = Path(__file__).parents[1]
NAMED = {path.stem: [f"+experiment={path.stem}"] for path in (PROJECT / "conf/experiment").glob("*.yaml")}
SWEPT = {
    f"{path.parent.name}-{name}": [
        *sweep.overrides,
        *variant,
        *(f"{key}={values[0]}" for key, values in sweep.grid.items()),
    ]
    for path in (PROJECT / "experiments").glob("*/sweep.yaml")
    for sweep in [OmegaConf.load(path)]
    for name, variant in sweep.variants.items()
}


@pytest.mark.parametrize("name", sorted(NAMED | SWEPT))
def test_it_trains(name, data_root, tmp_path, monkeypatch):
    monkeypatch.setattr("sg.runs.evaluation.Evaluator.__call__", lambda *_: {})
    config = compose([*(NAMED | SWEPT)[name], "train.steps=2", f"out_dir={tmp_path}"])
    if "mirror" in config.data:
        config.data["mirror"] = tmp_path.as_uri()  # so that a missing file is never downloaded
    summary = run(config, progress=False, plot=False)
    assert (summary["status"], summary["steps"]) == ("finished", 2)
    assert 0 < summary["train_loss"] < 10

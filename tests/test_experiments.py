"""A few steps of every named experiment, and of each variant of every sweep."""

import json
import runpy
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import torch

from sg.data import Data, TensorSplit
from sg.reports.published import read_published
from sg.runs import assembly, compose, run
from sg.sweeps.command import sweep
from sg.sweeps.grammar import plain
from sg.sweeps.spec import VARIANT, read_spec
from sg.sweeps.trials import overrides_at, points

PROJECT = Path(__file__).parents[1]
FILES = sorted((PROJECT / "experiments").glob("*/*.yaml"))
PUBLISHED = [path for path in FILES if path.stem.startswith("published")]
SWEEPS = [path for path in FILES if path not in PUBLISHED]
ON_OWN_TEXT = {"tiny_llama", "finetune_distilgpt2"}  # see tests/runs/test_hugging_face.py
NAMED = sorted({path.stem for path in (PROJECT / "conf/experiment").glob("*.yaml")} - ON_OWN_TEXT)


def named(path):
    return f"{path.parent.name}/{path.stem}"


@cache
def loaded(settings):
    """Each data set once. Those that need a download get a stand-in of the same form."""
    data = json.loads(settings)
    if data["_target_"].endswith(("cifar10", "cifar10_jpeg")):
        split = TensorSplit(torch.rand(8, 3, 32, 32), torch.arange(8))
        return Data("stand-in", "classification", (3, 32, 32), 10, split, split, split, "stand-in")
    if data["_target_"].endswith("penn_treebank"):
        data = {"_target_": "sg.data.text_stream", "root": data["root"], "context": data["context"]}
    if "mirror" in data:
        data["mirror"] = (PROJECT / "no-such-folder").as_uri()  # so that a missing file is never downloaded
    return assembly.build_data(replace(compose(), data=data))


@pytest.fixture
def two_steps(data_root, tmp_path_factory, monkeypatch):
    monkeypatch.setattr("sg.runs.evaluation.Evaluator.__call__", lambda *_: {})
    monkeypatch.setattr("sg.runs.loop.save_checkpoint", lambda *_: None)
    monkeypatch.setattr("sg.runs.lifecycle.build_data", lambda config: loaded(json.dumps(config.data)))

    def train(overrides):
        short = ["train.steps=2", "train.batch_size=4", f"out_dir={tmp_path_factory.mktemp('run')}"]
        summary = run(compose([*overrides, *short]), progress=False, plot=False)
        assert (summary["status"], summary["steps"]) == ("finished", 2), overrides
        return summary

    return train


@pytest.mark.parametrize("name", NAMED)
def test_a_named_experiment_trains(name, two_steps):
    assert 0 < two_steps([f"+experiment={name}"])["train_loss"] < 10


@pytest.mark.parametrize("path", SWEEPS, ids=named)
def test_each_variant_of_a_sweep_trains(path, two_steps, request):
    spec = read_spec(path)
    first_of_each = list({point.get(VARIANT): point for point in reversed(points(spec))}.values())
    turn = SWEEPS.index(path) % len(first_of_each)
    for point in first_of_each if request.config.getoption("exhaustive") else [first_of_each[turn]]:
        two_steps(overrides_at(spec, point).values())


@pytest.mark.parametrize("path", PUBLISHED, ids=named)
def test_each_published_value_names_a_cell_of_a_full_protocol(path):
    cells = [
        {key: plain(value.rpartition("=")[2]) for key, value in (overrides_at(spec, point) | point).items()}
        for spec in map(read_spec, path.parent.glob("full*.yaml"))
        for point in points(spec)
    ]
    for labels, _ in read_published(path).entries:
        assert any(labels.items() <= cell.items() for cell in cells), labels


@pytest.mark.exhaustive
def test_the_methods_costs_join_their_errors(tmp_path):
    folder = PROJECT / "experiments/methods"
    tiny = ["data=digits", "train.steps=2", "seed=0", "optim.lr=1e-3", "variant=backprop,dni"]
    assert sweep([str(folder / "short_fcn.yaml"), *tiny, "--jobs", "1", f"out_dir={tmp_path}"]) == 0
    costs = runpy.run_path(str(folder / "costs.py"))
    report = costs["with_costs"](tmp_path, 0.1)
    assert all(group.score(costs["TIME"]).mean > 0 for group in report.groups)
    assert [len(axes.patches) for axes in costs["draw"](report).axes] == [2, 2, 2]

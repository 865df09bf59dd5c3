"""What each release stored opens, goes on as it did in that release, and is reported.

scripts/pin_release.py made the files. To make a test here pass, write a migration and leave them as they are.
"""

import csv
import io
import json
import shutil
from pathlib import Path

import pytest
import torch

from sg.benchmark.tables import table
from sg.reports.command import report
from sg.runs import RunFolder, compose, load_trained, run
from sg.sweeps.command import sweep
from sg.sweeps.task import run_trial
from tests.fixtures import programs

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("fixtures/*/commands.json"))
# Processors round differently.
TOLERANCE = {"rtol": 1e-4, "atol": 1e-5}


def each(pattern):
    paths = [path for release in RELEASES for path in sorted(release.glob(pattern))]
    assert paths, pattern
    return pytest.mark.parametrize("stored", paths, ids=lambda path: "/".join(path.parts[-3:]))


def load(path):
    return torch.load(path, weights_only=True)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.fixture
def enter_copy(tmp_path, monkeypatch):
    """Works in a copy of a release's files, and returns their commands."""

    def enter(release):
        monkeypatch.chdir(shutil.copytree(release, tmp_path / "copy"))
        return json.loads(Path("commands.json").read_text())

    return enter


@pytest.fixture
def reported(capsys):
    def rows(folder):
        capsys.readouterr()
        assert report([str(folder), "--format=csv"]) == 0
        return list(csv.DictReader(io.StringIO(capsys.readouterr().out)))

    return rows


def assert_reached(folder, expected):
    reached = {
        "weights": load_trained(folder).model.state_dict(),
        "losses": [row["loss"] for row in RunFolder(folder).metrics()],
        "test_loss": RunFolder(folder).summary()["test_loss"],
    }
    torch.testing.assert_close(reached, expected, **TOLERANCE)


@each("runs/*")
def test_a_run_goes_on_as_in_its_release(stored, enter_copy, reported, caplog):
    if "dropout" in stored.name and not torch.backends.mkl.is_available():
        pytest.skip("the stored dropout masks came from MKL's generator")
    caplog.set_level("INFO")
    release, folder = stored.parents[1], Path("runs", stored.name)
    command = enter_copy(release)["runs"][stored.name]
    summary = run(compose(command.split()), progress=False, plot=False)
    # A run that started again from step 0 would reach the same weights.
    assert f"Resuming from step {RunFolder(stored).summary()['steps']} " in caplog.text
    assert_reached(folder, load(release / f"resumed/runs-{stored.name}.pt"))
    (row,) = reported(folder)
    assert float(row["test_loss_mean"]) == pytest.approx(summary["test_loss"])


@each("runs/finished")
def test_a_finished_run_is_loaded_reported_and_left_alone(stored, enter_copy, reported):
    command, folder = enter_copy(stored.parents[1])["runs"]["finished"], Path("runs/finished")
    summary, before = RunFolder(folder).summary(), contents(folder)
    assert run(compose([*command.split(), f"train.steps={summary['steps']}"])) == summary
    model, data = load_trained(folder)
    x, y = next(data.test.evaluation_batches(len(data.test)))
    loss = torch.nn.functional.cross_entropy(model(x), y).item()
    assert loss == pytest.approx(summary["test_loss"], rel=TOLERANCE["rtol"])
    assert float(reported(folder)[0]["test_loss_mean"]) == pytest.approx(summary["test_loss"])
    assert contents(folder) == before


@each("runs")
def test_stopped_runs_are_reported_beside_finished_ones(stored, reported):
    rows = reported(stored)
    assert len(rows) == len(list(stored.iterdir()))
    assert sum(bool(row["test_loss_mean"]) for row in rows) == 1


@each("sweep")
def test_a_sweep_resumes_only_its_stopped_trial(stored, enter_copy, reported, monkeypatch):
    command, started = enter_copy(stored.parent)["sweep"], []

    def run_here(tasks, workers):
        started.extend(task.folder.summary()["status"] for task in tasks)
        return [(task, failure.cause) for task in tasks if (failure := run_trial(task))]

    monkeypatch.setattr("sg.sweeps.launch.run_tasks", run_here)
    assert [row["n"] for row in reported("sweep")] == ["2", "1"]
    assert sweep(command.split()) == 0
    assert started == ["interrupted"]
    assert [row["n"] for row in reported("sweep")] == ["2", "2"]
    for name, expected in load(stored.parent / "resumed/sweep.pt").items():
        assert_reached(Path("sweep/trials", name), expected)


@each("states/*.pt")
def test_a_saved_state_goes_on_as_in_its_release(stored):
    expected = load(stored.parents[1] / f"resumed/states-{stored.name}")
    batches = expected.pop("batches")
    trainer = programs.trainer(stored.stem, batches[0])
    trainer.load_state_dict(load(stored))
    losses = trainer.run(batches)["loss"]
    torch.testing.assert_close(
        {"losses": losses, "weights": trainer.model.state_dict()}, expected, **TOLERANCE
    )


@each("pickled/net.pt")
def test_a_pickled_network_goes_on_as_in_its_release(stored):
    expected = load(stored.parents[1] / "resumed/pickled-net.pt")
    batches = expected.pop("batches")
    net = torch.load(stored, weights_only=False)
    losses = programs.OwnLoop(batches[0], net).run(batches)["loss"]
    torch.testing.assert_close({"losses": losses, "weights": net.state_dict()}, expected, **TOLERANCE)
    assert "cut/2/cosine" in net.diagnose(*batches[0])
    assert not any(each._forward_hooks for each in net.remove().modules())


@each("bench")
def test_a_benchmarks_record_gives_its_table(stored):
    (case,) = json.loads((stored / "bench.json").read_text())["cases"]
    assert table(case) in (stored / "bench.md").read_text()

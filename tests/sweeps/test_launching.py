import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from sg.reports.report import build_report
from sg.runs import compose, run
from sg.sweep import results_table
from sg.sweeps.command import sweep
from sg.sweeps.folder import SweepFolder
from sg.sweeps.local import ProcessWorker
from sg.sweeps.task import run_trial

TINY = [
    "device=cpu",
    "executor=serial",
    "method=backprop",
    "model.layers=2",
    "model.width=8",
    "train.kernels=default",
]
SHORT = [*TINY, "train.steps=3", "out_dir=out", "--jobs=1"]
NPZ = ["data=npz", "data.val_size=8", "train.batch_size=8"]
LOSSES = """
import os, pathlib, time
from torch.nn.functional import cross_entropy

def fine(output, y):
    return cross_entropy(output, y)

def infinite(output, y):
    return cross_entropy(output, y) / 0

def slow(output, y):
    if "SLOW" in os.environ and any(pathlib.Path("out").rglob("run.json")):  # not in the set-up's trials
        pathlib.Path("training").touch()
        time.sleep(0.3)
    return cross_entropy(output, y)
"""


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("sg.sweeps.launch.cores", lambda: 1)
    Path("sweep_losses.py").write_text(LOSSES)


@pytest.fixture
def in_process(monkeypatch):
    """Saves starting a worker. Returns the tasks that were run."""
    tasks = []

    def run_tasks(given, workers):
        tasks.extend(given)
        return [(task, failure.cause) for task in given if (failure := run_trial(task))]

    monkeypatch.setattr("sg.sweeps.launch.run_tasks", run_tasks)
    return tasks


def trials():
    folder = SweepFolder("out")
    return [folder.trial(entry["folder"]) for entry in folder.manifest()["trials"]]


def weights_alone(*overrides):
    return run(compose([*TINY, *overrides, "out_dir=alone"]), progress=False, plot=False)["weights_sha256"]


def test_a_killed_worker_and_a_diverged_trial_fail_alone(capsys, monkeypatch):
    before, submit = psutil.Process().children(), ProcessWorker.submit

    def submit_and_kill_the_first(worker, task):
        submit(worker, task)
        if task.config.loss is None:
            worker._process.kill()

    monkeypatch.setattr(ProcessWorker, "submit", submit_and_kill_the_first)
    assert sweep([*SHORT, "loss=null,sweep_losses.infinite,sweep_losses.fine"], results_table) == 1
    table, messages = capsys.readouterr()
    assert "2 of 3 trials failed" in messages and "by signal 9" in messages and "finite" in messages
    assert [trial.is_finished() for trial in trials()] == [False, False, True]
    assert trials()[2].summary()["weights_sha256"] == weights_alone("train.steps=3")
    assert "not run" in table and "1 thread a trial" in table
    assert psutil.Process().children() == before


def test_ctrl_c_saves_and_the_same_command_continues(in_process):
    settings = ["train.steps=40", "loss=sweep_losses.slow"]
    arguments = [*TINY, *settings, "seed=0,1", "out_dir=out", "--jobs=1"]
    command = [sys.executable, "-m", "sg.sweep", *arguments]
    with psutil.Popen(
        command,
        env=os.environ | {"SLOW": "1", "LOKY_MAX_CPU_COUNT": "1"},
        stderr=subprocess.PIPE,
        process_group=0,
    ) as launcher:
        try:
            while not Path("training").exists() and launcher.poll() is None:
                time.sleep(0.1)
            time.sleep(1)
            workers = launcher.children(recursive=True)
            os.killpg(launcher.pid, signal.SIGINT)
            messages = launcher.communicate(timeout=60)[1]
        finally:
            if launcher.poll() is None:
                launcher.kill()
    assert launcher.returncode == 130 and b"Traceback" not in messages
    _, alive = psutil.wait_procs(workers, timeout=5)  # the system reaps an orphan a moment later
    assert workers and not alive
    stopped, waiting = (trial.summary() for trial in trials())
    assert stopped["status"] == "interrupted" and 0 < stopped["steps"] < 40 and waiting is None

    assert sweep(arguments) == 0
    assert trials()[0].summary()["weights_sha256"] == weights_alone(*settings)


def test_more_seeds_and_values_reuse_finished_trials(in_process):
    assert sweep([*SHORT, "optim.lr=0.01", "seed=0,1"]) == 0
    assert sweep([*SHORT, "optim.lr=1e-2,0.1", "seed=0,1"]) == 0
    assert sweep([*SHORT, "optim.lr=1e-2,0.1", "seed=2,1"]) == 0
    ran = [(task.config.optim["lr"], task.config.seed) for task in in_process]
    assert ran == [(0.01, 0), (0.01, 1), (0.1, 0), (0.1, 1), (0.01, 2), (0.1, 2)]
    assert len(trials()) == 6

    assert sweep([*SHORT, "optim.lr=1e-2,0.1", "seed=3,4", "model.width=4"]) == 0
    assert [trial.record()["config"]["model"]["width"] for trial in trials()] == [4] * 4


def test_a_finished_trial_is_not_reused_after_its_experiment_changed(in_process, capsys):
    file = Path("conf/experiment/mine.yaml")
    file.parent.mkdir(parents=True)
    for rate, status in ((0.1, 0), (0.2, 2)):
        file.write_text(f"optim: {{lr: {rate}}}")
        assert sweep([*SHORT, "+experiment=mine", "-cd", "conf"]) == status
    assert "optim.lr: the run has 0.1, this config 0.2" in capsys.readouterr().err


@pytest.mark.parametrize("swept", ["seed", "model.dropout"])
def test_no_trial_joins_those_of_an_edited_experiment(in_process, capsys, swept):
    file = Path("conf/experiment/mine.yaml")
    file.parent.mkdir(parents=True)
    for rate, values, status in ((0.1, (0, 1), 0), (0.2, (2, 3), 2), (0.1, (2, 3), 0)):
        file.write_text(f"optim: {{lr: {rate}}}")
        values = ",".join(str(value if swept == "seed" else value / 10) for value in values)
        assert sweep([*SHORT, "+experiment=mine", "-cd", "conf", f"{swept}={values}"]) == status
    assert "optim.lr: the run has 0.1, this config 0.2" in capsys.readouterr().err
    assert [task.config.optim["lr"] for task in in_process] == [0.1] * 4


def write_data(name, seed):
    generator = np.random.default_rng(seed)
    np.savez(name, x=generator.normal(size=(40, 3)), y=generator.integers(2, size=40))


def test_no_trial_joins_those_of_other_data(in_process, capsys):
    for version, status in ((0, 0), (1, 2)):
        write_data("mine.npz", version)
        assert sweep([*SHORT, *NPZ, "data.path=mine.npz", f"seed={2 * version},{2 * version + 1}"]) == status
    assert "other data" in capsys.readouterr().err and len(trials()) == 2


def test_data_that_follows_the_seed_is_averaged(in_process):
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/folds.yaml").write_text(
        "defaults: [override /data: npz]\ndata:\n  path: fold${seed}.npz"
    )
    for seed in range(3):
        write_data(f"fold{seed}.npz", seed)
    for seeds in ("0,1", "1,2"):
        assert sweep([*SHORT, *NPZ[1:], "+experiment=folds", "-cd", "conf", f"seed={seeds}"]) == 0
    assert [len(group.finished) for group in build_report([Path("out")]).groups] == [3]


def test_a_folder_in_use_or_of_another_format_is_refused(capsys):
    with SweepFolder("out").claimed():
        assert sweep(SHORT) == 2
    Path("out/sweep.json").write_text('{"format": 99}')
    assert sweep(SHORT) == 2
    messages = capsys.readouterr().err
    assert "Another process" in messages and "format 99" in messages


def test_wandb_gets_each_trial_in_the_sweeps_group_with_its_plot(in_process, monkeypatch):
    started = []
    monkeypatch.setattr("sg.runs.loggers.WandbLogger.start", lambda self, *_: started.append(self.group))
    monkeypatch.setattr("sg.runs.loggers.WandbLogger.log", lambda *_: None)
    monkeypatch.setattr("sg.runs.loggers.WandbLogger.finish", lambda *_: None)
    monkeypatch.setattr("sg.runs.lifecycle.plot_curves", lambda rows, path: path.touch())
    assert sweep([*SHORT, "logger=wandb", "logger.mode=offline", "seed=0,1"]) == 0
    assert started == ["out", "out"]
    assert all((trial.path / "curves.png").exists() for trial in trials())

"""Sweeps on Slurm, whose commands are replaced by shell scripts."""

import os
import sys
from pathlib import Path

import pytest

from sg.runs import compose, run
from sg.sweeps import cluster, pool
from sg.sweeps.command import sweep
from sg.sweeps.folder import SweepFolder

submitit = pytest.importorskip("submitit")

TINY = ["executor=serial", "method=backprop", "model.layers=2", "model.width=8", "train.kernels=default"]
SLURM = [*TINY, "device=cpu", "out_dir=out", "--submitit", "slurm"]
# Its nth call does what the nth line of `script` says: refuse, run the job, or give it a state and no more.
SBATCH = """
echo "$1" >> submitted
id=$(wc -l < submitted | tr -d ' ')
read -r action state <<END
$(sed -n "${id}p" script)
END
if [ "$action" = refuse ]; then echo "sbatch: error: QOSMaxSubmitJobPerUserLimit" >&2; exit 1; fi
echo "$id|${state:-RUNNING}|node" >> states
if [ "$action" = run ]; then
  SLURM_JOB_ID=$id SUBMITIT_EXECUTOR=slurm "$PYTHON" -m submitit.core._submit out/submitit > job$id.log 2>&1 &
fi
echo "Submitted batch job $id"
"""
COMMANDS = {
    "sbatch": SBATCH,
    "sacct": "echo 'JobID|State|NodeList'; cat states",
    "scancel": 'echo "$1" >> cancelled',
    "srun": "exit 1",
    "scontrol": "exit 1",
}
LOSSES = """
import os, pathlib, signal
from torch.nn.functional import cross_entropy

calls = 0

def signalled(output, y):
    global calls
    calls += 1
    name = pathlib.Path(f"signal{os.environ.get('SLURM_JOB_ID')}")
    if calls == 4 and name.exists():
        signal.raise_signal(signal.Signals[name.read_text()])
    return cross_entropy(output, y)

def noting_gpus(output, y):
    pathlib.Path("gpus").write_text(os.environ.get("CUDA_VISIBLE_DEVICES", "all"))
    return cross_entropy(output, y)
"""


@pytest.fixture(autouse=True)
def _cluster(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("slurm_losses.py").write_text(LOSSES)
    Path("bin").mkdir()
    for name, text in COMMANDS.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{text}\n")
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    monkeypatch.setenv("PYTHON", sys.executable)
    monkeypatch.setattr(submitit.SlurmJob, "watcher", type(submitit.SlurmJob.watcher)(delay_s=0))
    monkeypatch.setattr(pool, "RETRY_SECONDS", (0, 0))
    monkeypatch.setattr(cluster, "SECONDS_TO_SAVE", 0)


def script(*actions):
    Path("script").write_text("\n".join(actions) + "\n")


def lines(name):
    return Path(name).read_text().split() if Path(name).exists() else []


def summaries():
    folder = SweepFolder("out")
    return [folder.trial(entry["folder"]).summary() for entry in folder.manifest()["trials"]]


def test_a_refused_job_is_submitted_again_and_cancels_no_other():
    script("run", "refuse", "refuse", "refuse", "run")
    assert sweep([*SLURM, "train.steps=2", "seed=0,1"]) == 0
    assert [summary["status"] for summary in summaries()] == ["finished"] * 2
    assert not lines("cancelled")


@pytest.mark.parametrize("actions", [["refuse"], ["skip PREEMPTED", "refuse", "refuse", "refuse"]])
def test_refusals_end_a_sweep_that_has_no_job_left(actions, capsys):
    script(*actions)
    assert sweep(SLURM) == 2
    assert "QOSMaxSubmitJobPerUserLimit" in capsys.readouterr().err
    assert len(lines("submitted")) == len(actions)


def test_a_trial_saves_at_the_time_limit_and_when_pre_empted_and_goes_on(monkeypatch):
    monkeypatch.setattr(cluster, "SECONDS_TO_SAVE", 120)
    settings = ["train.steps=12", "train.log_every=1", "loss=slurm_losses.signalled"]
    script("run", "run PREEMPTED", "run")
    Path("signal1").write_text("SIGUSR2")
    Path("signal2").write_text("SIGTERM")
    assert sweep([*SLURM, *settings]) == 0
    alone = run(compose([*TINY, *settings, "device=cpu", "out_dir=alone"]), progress=False, plot=False)
    assert summaries()[0]["weights_sha256"] == alone["weights_sha256"]
    assert lines("cancelled") == ["1", "2"]
    # An origin is added only by a start that finds saved steps.
    [entry] = SweepFolder("out").manifest()["trials"]
    assert len(SweepFolder("out").trial(entry["folder"]).origins()) == 3


def test_a_job_that_someone_cancelled_is_not_submitted_again(monkeypatch, capsys):
    script("skip CANCELLED by 1000")
    monkeypatch.setattr(submitit.SlurmJob, "result", lambda job: pool.Failure("interrupted"))
    assert sweep(SLURM) == 1
    assert "job 1 was cancelled" in capsys.readouterr().err and len(lines("submitted")) == 1


def test_a_trial_that_never_gets_further_fails(capsys):
    script(*["skip TIMEOUT", "skip NODE_FAIL", "skip PREEMPTED"] * 3)
    assert sweep(SLURM) == 1
    assert "Raise timeout_min" in capsys.readouterr().err and len(lines("submitted")) == pool.MAX_STALLS


def test_the_local_back_end_runs_a_trial_with_its_share_of_the_gpus(monkeypatch):
    monkeypatch.setattr("sg.sweeps.launch.free_gpus", lambda configs: ["5"])
    settings = [*TINY, "device=cpu", "train.steps=3", "loss=slurm_losses.noting_gpus"]
    assert sweep([*settings, "out_dir=out", "--submitit", "local"]) == 0
    assert lines("gpus") == ["5"] and summaries()[0]["status"] == "finished"

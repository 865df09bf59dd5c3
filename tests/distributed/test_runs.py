import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from sg.errors import UsageError
from sg.runs import Interrupted, RunFolder, compose, run

TINY = [
    "device=cpu",
    "model.width=16",
    "model.dropout=0.1",
    "schedule.delay=2",
    "loss=tests.distributed.sabotage.loss",
    "train.steps=40",
    "train.batch_size=32",
    "train.log_every=3",
    "train.eval_every=20",
    "train.diagnose_every=20",
    "train.checkpoint_every=10",
]


def results_in(folder):
    rows = [
        {key: each for key, each in row.items() if "seconds" not in key}
        for row in RunFolder(folder).metrics()
    ]
    return RunFolder(folder).summary()["weights_sha256"], rows


@pytest.fixture(scope="module")
def serial(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serial")
    run(compose([*TINY, "executor=serial", f"out_dir={folder}"]), progress=False, plot=False)
    return results_in(folder)


def training(rank, root, sabotage=None, odd_override=None):
    """Each rank works in a folder of its own, as on hosts that share no files."""
    (root / str(rank)).mkdir(exist_ok=True)
    os.chdir(root / str(rank))
    if sabotage and rank == int(os.environ["WORLD_SIZE"]) - 1:
        os.environ["SABOTAGE"] = sabotage
    overrides = [
        *TINY,
        "executor=distributed",
        "out_dir=run",
        *([odd_override] if rank and odd_override else []),
    ]
    try:
        return run(compose(overrides), progress=False, plot=False)
    except Interrupted as stop:
        return stop.signal_number


def test_a_signal_to_another_rank_saves_the_run_and_it_resumes_with_no_shared_files(pair, tmp_path, serial):
    assert pair.call(training, tmp_path, "SIGTERM") == [signal.SIGTERM] * 2
    stopped = RunFolder(tmp_path / "0/run").summary()
    assert stopped["status"] == "interrupted" and 10 < stopped["steps"] < 40
    first, second = pair.call(training, tmp_path)
    assert first == second and first["engine"]["executor"]["name"] == "distributed"
    assert results_in(tmp_path / "0/run") == serial
    assert pair.call(training, tmp_path) == [first, first]
    assert not list((tmp_path / "1").iterdir())


def test_ranks_with_different_settings_are_refused_before_anything_is_written(trio, tmp_path):
    for error in trio.outcomes(training, tmp_path, None, "optim.lr=0.5"):
        assert isinstance(error, UsageError) and "optim.lr: rank 0 has 0.001, rank 1 0.5" in str(error)
    assert not list(tmp_path.glob("*/*"))


@pytest.mark.exhaustive
def test_torchrun_restarts_a_killed_run_in_the_folder_that_it_was_given(tmp_path, serial):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, "--nproc-per-node=2", "--max-restarts=1", "-m", "sg.train", "executor=distributed"]
    environment = {"PYTHONPATH": str(Path(__file__).parents[2]), "GLOO_SOCKET_IFNAME": "lo"}
    environment |= {"SABOTAGE": "SIGKILL", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [*command, *TINY],
        cwd=tmp_path,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stderr
    assert "Resuming from step 10" in done.stderr and done.stdout.count("Finished 40 steps") == 1
    (folder,) = (tmp_path / "outputs").iterdir()
    assert results_in(folder) == serial

"""Trials as jobs of submitit: on Slurm, or on its local back end."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from sg.errors import UsageError
from sg.sweeps.pool import SubmissionRefusedError
from sg.sweeps.task import INTERRUPTED, Failure, TrialTask, run_trial

_ONE_DAY = 24 * 60  # submitit's own limit is five minutes
_SECONDS_BETWEEN_LOOKS = 0.5
SECONDS_TO_SAVE = 60  # Slurm calls a job ended from its SIGTERM on, and by default kills it 30 s later
_ENDED_BY_SLURM = ("PREEMPTED", "TIMEOUT", "NODE_FAIL", "BOOT_FAIL")
_GPUS = "CUDA_VISIBLE_DEVICES"


class SubmititWorker:
    def __init__(self, cluster: str, folder: Path, resources: dict[str, Any], gpu: str | None) -> None:
        """`gpu` is this worker's share on the local back end. With None it sees what the launcher sees."""
        try:
            import submitit
        except ImportError:
            raise UsageError("--submitit needs submitit: install sg with its 'slurm' extra.") from None
        try:
            self._executor = submitit.AutoExecutor(folder / "submitit", cluster=cluster)
            self._executor.update_parameters(**{"name": "sg", "timeout_min": _ONE_DAY, **resources})
        except (RuntimeError, NameError, ValueError, AssertionError) as error:
            raise UsageError(f"submitit refused: {error}") from error
        self._is_local = cluster == "local"
        # The local back end gives every job the same GPUs, and by default none.
        deals_gpus = self._is_local and not any(key.endswith("visible_gpus") for key in resources)
        self._environment = {_GPUS: gpu or os.environ.get(_GPUS)} if deals_gpus else {}
        self._job: submitit.Job[Failure | None] | None = None
        self._cancelled = False

    def submit(self, task: TrialTask) -> None:
        try:
            self._job = self._executor.submit(run_job, task, self._environment)
        except (RuntimeError, OSError) as error:
            raise SubmissionRefusedError(str(error).strip()) from error

    def result(self) -> Failure | None:
        job = self._job
        # submitit waits for ever for a pre-empted job that Slurm does not put back in the queue.
        while job and not (self._cancelled or job.done() or job.state in _ENDED_BY_SLURM):
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        deadline = time.monotonic() + SECONDS_TO_SAVE
        while job and not self._cancelled and _is_cut_off(job) and time.monotonic() < deadline:
            time.sleep(_SECONDS_BETWEEN_LOOKS)  # it may still be saving, and hold the folder's lock
        if job is None or self._cancelled:
            return Failure(INTERRUPTED)
        try:
            failure = _outcome(job)
            if failure and failure.resumable:
                job.cancel(check=False)  # Slurm may have queued it again, and the trial is to run once
            return failure
        finally:
            self._job = None

    def stop(self) -> None:
        if not self._is_local:
            self.close()  # Slurm sends SIGTERM, and gives the trial time to save
        elif (job := self._job) and not job.done():  # cancelling a local job would kill it at once
            with suppress(ProcessLookupError):
                os.kill(int(job.job_id), signal.SIGTERM)

    def close(self) -> None:
        job, self._job, self._cancelled = self._job, None, True
        if job:
            job.cancel(check=False)


def run_job(task: TrialTask, environment: dict[str, str | None]) -> Failure | None:
    # submitit's handler would end the job unsaved. The run sets its own for as long as it trains.
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    for name, value in environment.items():
        os.environ.pop(name, None)
        if value is not None:
            os.environ[name] = value
    return run_trial(task)


def _is_cut_off(job: Any) -> bool:
    return job.state in _ENDED_BY_SLURM and not job.paths.result_pickle.exists()


def _outcome(job: Any) -> Failure | None:
    if _is_cut_off(job):
        return Failure(f"job {job.job_id} ended as {job.state}", resumable=True)
    try:
        failure = job.result()
    except RuntimeError:
        return Failure(f"job {job.job_id} gave no result. See {job.paths.stderr}.")
    if failure is None or failure.cause != INTERRUPTED:
        return failure
    if job.get_info(mode="force").get("State", "").startswith("CANCELLED"):
        return Failure(f"job {job.job_id} was cancelled")
    return Failure(f"job {job.job_id} was pre-empted or ran out of time", resumable=True)

"""Trials as jobs of submitit: on Slurm, or on its local back end."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from sg.errors import UsageError
from sg.sweeps.task import Failure, Task, run_trial

_ONE_DAY = 24 * 60  # submitit's own limit is five minutes
_SECONDS_BETWEEN_LOOKS = 0.5


class SubmititWorker:
    def __init__(self, cluster: str, folder: Path, resources: dict[str, Any]) -> None:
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
        self._job: submitit.Job[Failure | None] | None = None
        self._cancelled = False

    def submit(self, task: Task) -> None:
        from submitit.core.utils import FailedJobError

        try:
            self._job = self._executor.submit(run_trial, task)
        except FailedJobError as error:
            raise UsageError(f"The job was not accepted: {error}") from error

    def result(self) -> Failure | None:
        job = self._job
        assert job is not None
        while not job.done() and not self._cancelled:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        if self._cancelled:
            return Failure("interrupted")
        try:
            return job.result()
        except RuntimeError:
            return Failure(f"job {job.job_id} gave no result. See {job.paths.stderr}.")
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

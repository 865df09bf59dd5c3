"""A sweep from its description to its finished trials."""

import json
import logging
import os
import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from sg.errors import UsageError
from sg.runs import Config
from sg.runs.resume import continuing, require_same_data
from sg.sweeps.cluster import SubmititWorker
from sg.sweeps.folder import SweepFolder, TrialFolder
from sg.sweeps.local import ProcessWorker, cores, free_gpus
from sg.sweeps.origin import commit
from sg.sweeps.pool import TrialWorker, run_tasks
from sg.sweeps.spec import Spec
from sg.sweeps.task import TrialTask
from sg.sweeps.trials import Planner, SweepTrial

log = logging.getLogger(__name__)
SLURM_JOBS = 64


def describe(trials: list[SweepTrial], folder: SweepFolder) -> str:
    lines = [
        f"{(place.summary() or {}).get('status', 'new'):<12}{place.path.name}\n"
        f"{'':<12}{shlex.join(trial.overrides.values())}"
        for trial, place in zip(trials, folder.place(trials), strict=True)
    ]
    return "\n".join([*lines, f"{len(trials)} trials in {folder.path}. Nothing was run."])


def launch(
    spec: Spec,
    config_dir: str | None,
    trials: list[SweepTrial],
    folder: SweepFolder,
    command: list[str],
    jobs: int | None,
    cluster: str | None,
) -> list[tuple[TrialTask, str]]:
    """Run what is not finished. Returns the failed trials with their causes."""
    with folder.claimed():
        # Two variants with the same overrides share a folder, and run once.
        placed = {
            place.path: (trial.config, place)
            for trial, place in zip(trials, folder.place(trials), strict=True)
        }
        _require_same_settings([*placed.values(), *_earlier(spec, config_dir, trials, folder)], trials)
        todo = [(config, place) for config, place in placed.values() if not place.is_finished()]
        workers, threads = _workers([config for config, _ in todo], jobs, cluster, spec, folder.path)
        folder.write_manifest(spec, trials, command)
        log.info(
            "%d trials in %s, %d of them finished before.", len(placed), folder.path, len(placed) - len(todo)
        )
        if not todo:
            return []
        log.info("Running %d at a time. Threads for each: %d.", len(workers), threads)
        revision = commit()
        tasks = [
            TrialTask(_within(folder, place, config), place, revision, threads) for config, place in todo
        ]
        return run_tasks(tasks, workers)


def _workers(
    configs: list[Config], jobs: int | None, cluster: str | None, spec: Spec, path: Path
) -> tuple[list[TrialWorker], int]:
    gpus: list[str] = []
    if cluster == "slurm":
        count, threads = min(jobs or SLURM_JOBS, len(configs)), 1
    else:
        pinned = {config.device for config in configs if config.device.startswith("cuda:")}
        gpus = [] if pinned else free_gpus(configs)
        # Threads change rounding and timing, so they must not depend on how many trials are left.
        jobs = jobs or (1 if pinned else len(gpus) or cores())
        count, threads = min(jobs, len(configs)), max(1, cores() // jobs)
        if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
            threads = max(1, min(threads, int(asked)))
    shares = [gpus[index % len(gpus)] if gpus else None for index in range(count)]
    if cluster is None:
        return [ProcessWorker(gpu) for gpu in shares], threads
    resources = {"cpus_per_task": threads} | spec.resources
    return [SubmititWorker(cluster, path, resources, gpu) for gpu in shares], resources["cpus_per_task"]


def _within(sweep: SweepFolder, place: TrialFolder, config: Config) -> Config:
    logger = config.logger
    if logger.get("group", "") is None:
        logger = logger | {"group": sweep.path.resolve().name}
    return replace(config, out_dir=str(place.path), logger=logger)


def _earlier(
    spec: Spec, config_dir: str | None, trials: list[SweepTrial], folder: SweepFolder
) -> Iterator[tuple[Config, TrialFolder]]:
    """The other trials that will share the table, with the config that today's files give them."""
    planner, planned = Planner(spec, config_dir, folder.revision), {trial.identity for trial in trials}
    for entry in folder.earlier_entries(spec, trials):
        if entry["folder"].rpartition("-")[2] not in planned:
            with suppress(UsageError):  # its option's file is gone, so there is nothing to compare with
                yield planner.trial(entry["point"]).config, folder.trial(entry["folder"])


def _require_same_settings(placed: list[tuple[Config, TrialFolder]], trials: list[SweepTrial]) -> None:
    """A trial is skipped, resumed or joined by others only if its config and its data are what they were."""
    in_use = {json.dumps(trial.config.data, sort_keys=True) for trial in trials}
    fingerprints: dict[str, str] = {}
    for config, place in placed:
        if not (record := place.record()):
            continue
        recorded = record["config"]
        device = recorded["device"] if config.device == "auto" else config.device
        continuing(replace(config, device=device), record, place.path)
        if not place.is_finished():
            continue
        if recorded["train"]["steps"] != config.train.steps:
            raise UsageError(
                f"{place.path} ran with train.steps={recorded['train']['steps']}, and its config now has "
                f"{config.train.steps}. Give train.steps as an override, or choose another out_dir."
            )
        from sg.runs.assembly import build_data  # imports torch

        data = json.dumps(config.data, sort_keys=True)
        if data not in in_use:
            continue
        if data not in fingerprints:
            fingerprints[data] = build_data(config).fingerprint
        require_same_data(fingerprints[data], record, place.path)

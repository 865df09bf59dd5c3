"""The command line of `sg.sweep`."""

import argparse
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from sg.errors import UsageError
from sg.runs.commands import exit_status
from sg.runs.migrations import latest_revision
from sg.sweeps.criterion import Criterion
from sg.sweeps.folder import SweepFolder
from sg.sweeps.launch import describe, launch
from sg.sweeps.origin import portable_command
from sg.sweeps.spec import Spec, read_spec
from sg.sweeps.terminal import show
from sg.sweeps.trials import digest, plan, shapes_results

log = logging.getLogger(__name__)


def sweep(arguments: Sequence[str], results: Callable[[Path], str] | None = None) -> int:
    """Returns the exit status. `results` turns the sweep's folder into the text to print at the end."""
    options = _parser().parse_intermixed_args(arguments)
    failures = []

    def command() -> None:
        spec, folder = _read(options)
        if folder.revision < latest_revision():
            log.info("%s keeps the defaults that it started with. A new out_dir gets today's.", folder.path)
        trials = plan(spec, options.config_dir, folder.revision)
        if options.dry_run:
            show(describe(trials, folder))
            return
        typed = portable_command(arguments)
        failures.extend(
            launch(spec, options.config_dir, trials, folder, typed, options.jobs, options.submitit)
        )
        try:
            if results:
                show(results(folder.path))
        finally:
            if failures:
                log.error("%d of %d trials failed:", len(failures), len(trials))
            for task, cause in failures:
                log.error("  %s: %s", task.folder.path, cause)

    return exit_status(command) or int(bool(failures))


def _read(options: argparse.Namespace) -> tuple[Spec, SweepFolder]:
    words = options.words
    has_file = "=" not in words[0] and not (words[0].startswith("~") and "/" not in words[0])
    file = Path(words[0]).expanduser() if has_file or Path(words[0]).is_file() else None
    spec = read_spec(file) if file else Spec()
    spec.apply(words[1:] if file else words)
    if options.random is not None:
        if not spec.space:
            raise UsageError("--random needs a key to draw, such as 'optim.lr=tag(log,interval(1e-4,1e-2))'.")
        spec.draws = options.random
    spec.tune += options.tune
    spec.select = options.select or spec.select
    if spec.select:
        Criterion.parse(spec.select)
    if options.jobs is not None and options.jobs < 1:
        raise UsageError(f"--jobs must be at least 1, not {options.jobs}.")
    out_dir = spec.take("out_dir")
    if out_dir == "":
        raise UsageError("out_dir is empty. Name a folder, or leave it out.")
    fixed = digest(each.override(each.values[0]) for key, each in spec.extra.items() if shapes_results(key))
    name = f"{file.resolve().parent.name}-{file.stem}" if file else f"sweep-{fixed}"
    return spec, SweepFolder(out_dir or Path("multirun", name))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m sg.sweep",
        description="Run many trials in parallel. The same command again skips the finished ones.",
        epilog="example: python -m sg.sweep +experiment=quickstart method=backprop,dni seed=0,1,2",
    )
    add = parser.add_argument
    add("words", nargs="+", metavar="[SWEEP.yaml] key=value", help="a sweep file, overrides, or both")
    add("-j", "--jobs", type=int, metavar="N", help="trials at a time; default: one for each GPU, else core")
    add("-n", "--dry-run", action="store_true", help="check and list the trials, and run none")
    add("--random", type=int, metavar="N", help="draws for the keys that are given as interval(low,high)")
    add("--tune", action="append", default=[], metavar="KEY", help="report only this key's best value")
    add("--select", metavar="METRIC", help="what decides the best: val_error, or max:val_NAME")
    add("--submitit", choices=["slurm", "local"], help="run each trial as a job of submitit")
    add("-cd", "--config-dir", help="a folder with your own experiments and group options")
    return parser

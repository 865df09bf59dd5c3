"""The command lines of `sg.train` and `sg.cuts`."""

import argparse
import logging
import os
import signal
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from hydra._internal.hydra import Hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from sg.errors import StageError, UsageError
from sg.runs import Interrupted, compose, run
from sg.runs.config.files import BUILT_IN
from sg.runs.config.loader import PRIMARY, Loader, job_values, new_command
from sg.runs.config.schema import to_config
from sg.runs.folder import new_folder
from sg.runs.migrations import latest_revision

log = logging.getLogger("sg")


def train(arguments: Sequence[str]) -> int:
    parser = _parser("sg.train", "Train one model, or resume the run in out_dir.")
    parser.add_argument("-m", "--multirun", action="store_true", help="run each combination, as in seed=0,1")
    parser.add_argument("-c", "--cfg", nargs="?", const="job", choices=["job"], help="only print the config")
    options = parser.parse_intermixed_args(arguments)

    def command() -> None:
        if options.cfg:
            print(OmegaConf.to_yaml(asdict(compose(options.overrides, options.config_dir))), end="")
        elif options.multirun and "TORCHELASTIC_RUN_ID" in os.environ:
            raise UsageError(
                "Under torchrun, each rank would start a sweep. Call torchrun once for each run."
            )
        elif options.multirun:
            _multirun(options.overrides, options.config_dir)
        else:
            summary = run(config := compose(options.overrides, options.config_dir))
            if not config.executor.get("_target_", "").endswith(".Distributed") or os.environ["RANK"] == "0":
                print(describe(summary))

    return exit_status(command)


def cuts(arguments: Sequence[str]) -> int:
    options = _parser("sg.cuts", "List the places where the model can be cut.").parse_intermixed_args(
        arguments
    )

    def command() -> None:
        config = compose(options.overrides, options.config_dir)
        from sg.runs.cut_table import cut_table  # imports torch

        print(cut_table(config))

    return exit_status(command)


def exit_status(command: Callable[[], None]) -> int:
    """Run a command with sg's messages on standard error, and no traceback for what the user can fix."""
    handler, level = logging.StreamHandler(), log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        command()
    except Interrupted as stop:
        log.info("%s", stop)
        return 128 + stop.signal_number
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except UsageError as error:
        log.error("Error: %s", error)
        return 2
    except (StageError, OSError) as error:
        # A crash in a stage is a bug in the model or in sg, and its traceback is the lead.
        is_crash = isinstance(error, StageError) and error.__cause__ is not None
        log.error("Error: %s", error, exc_info=is_crash and not isinstance(error.__cause__, UsageError))
        return 1
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = True
    return 0


def describe(summary: dict[str, Any]) -> str:
    lines = [
        f"Finished {summary['steps']:,} steps in {summary['train_seconds']:.1f} s of training "
        f"({summary['samples_per_second']:,.0f} samples/s)."
    ]
    if "best_step" in summary:
        early = "Stopped early. " if summary["stopped_early"] else ""
        lines.append(
            f"{early}The scores are of step {summary['best_step']:,}, the best by {summary['selected_by']}."
        )
    for name, value in summary.items():
        if name.startswith(("test_", "val_", "solved_")):
            shown = "not finite" if value is None else f"{value:.4g}"
            lines.append(f"  {name:<24} {shown}{'%' if name in ('test_error', 'val_error') else ''}")
    lines += [f"  {name:<24} {summary[name]}" for name in ("weights_sha256", "out_dir")]
    return "\n".join(lines)


def _parser(module: str, description: str) -> argparse.ArgumentParser:
    groups = [
        f"  {'+' * (group.name == 'experiment')}{group.name}="
        + "|".join(sorted(file.stem for file in group.glob("*.yaml")))
        for group in sorted(BUILT_IN.iterdir())
        if group.is_dir()
    ]
    parser = argparse.ArgumentParser(
        prog=f"python -m {module}",
        description=description,
        epilog="\n".join(
            ["groups:", *groups, "", "`python -m sg.train [overrides] --cfg` prints every key and its value."]
        ),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("overrides", nargs="*", help="for example: +experiment=quickstart train.steps=100")
    parser.add_argument("-cd", "--config-dir", help="a folder with your own experiments and group options")
    return parser


def _multirun(overrides: list[str], config_dir: str | None) -> None:
    """Hydra's sweeper and launcher, with job n in out_dir/n."""
    loader = Loader(config_dir, latest_revision())
    if loader.load_configuration(PRIMARY, overrides, RunMode.MULTIRUN).out_dir is None:
        overrides = [f"hydra.sweep.dir='{new_folder('multirun')}'", *overrides]
    Hydra("sg", loader).multirun(PRIMARY, partial(_job, config_dir), ["hydra.mode=MULTIRUN", *overrides])


def _job(config_dir: str | None, composed: DictConfig) -> float | None:
    """Returns the validation loss, for sweepers that minimise."""
    hydra = HydraConfig.get()
    config = to_config(job_values(composed), new_command(hydra.overrides.task, config_dir))
    summary = run(replace(config, out_dir=hydra.runtime.output_dir))
    print(describe(summary))
    return summary.get("val_loss")

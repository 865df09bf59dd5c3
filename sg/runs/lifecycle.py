"""A run from its config to its summary: claim the folder, start or resume, train, test, report."""

import hashlib
import logging
import uuid
from collections.abc import Iterable
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, replace
from functools import partial
from importlib.metadata import version
from typing import Any

import torch

from sg.contention import share_cores
from sg.engine.executors import Distributed
from sg.randomness import seeded_globals
from sg.runs.assembly import build_data, build_executor, resolve_device
from sg.runs.config import Config
from sg.runs.config.components import build
from sg.runs.folder import PLOT, PRETRAINED, RunFolder
from sg.runs.launch import Launch
from sg.runs.loggers import Logger
from sg.runs.loop import Loop
from sg.runs.migrations import latest_revision
from sg.runs.plots import plot_curves
from sg.runs.pretrained import is_from_transformers, write_pretrained
from sg.runs.ranks import run_on_ranks
from sg.runs.resume import continuing, require_same_data, with_choices, with_earlier_defaults
from sg.runs.signals import Interrupted
from sg.runs.trained import load_trained

log = logging.getLogger(__name__)
Summary = dict[str, Any]


def run_to_end(config: Config, show_progress: bool, plot: bool) -> Summary:
    # Before the ranks part ways, since each builds its stages from its own config.
    if config.out_dir is not None and (record := RunFolder(config.out_dir).record()):
        config = with_earlier_defaults(config, record["revision"])
    config = replace(config, device=resolve_device(config.device))
    share_cores()
    executor = build_executor(config)
    if isinstance(executor, Distributed):
        return run_on_ranks(config, executor, partial(_run, show_progress=show_progress, plot=plot))
    return _run(config, Launch(executor), show_progress, plot)


def _run(config: Config, launch: Launch, show_progress: bool, plot: bool) -> Summary:
    with ExitStack() as stack:
        folder, record, earlier = None, None, None
        if config.out_dir is not None:
            folder = stack.enter_context(RunFolder(config.out_dir).claimed())
            record, earlier = folder.record(), folder.summary()
            if record:
                config = continuing(config, record, folder.path)
        data = build_data(config)
        if folder and record:
            require_same_data(data.fingerprint, record, folder.path)
        finished_at = earlier["steps"] if earlier and earlier["status"] == "finished" else None
        if earlier and finished_at == config.train.steps:
            log.info("%s is already finished. A larger train.steps extends it.", config.out_dir)
            return earlier
        if earlier and earlier.get("stopped_early") and earlier["steps"] <= config.train.steps:
            log.info("%s is already finished: it ran out of patience.", config.out_dir)
            return earlier
        if folder and config.train.steps in folder.finishes():
            if (folder.path / PRETRAINED).exists():
                model = load_trained(folder.path, data, steps=config.train.steps).model
                if is_from_transformers(model):
                    write_pretrained(model, data.tokenizer, folder.path / PRETRAINED)
            folder.return_to(config.train.steps)
            if plot:
                plot_curves(folder.metrics(), folder.path / PLOT)
            log.info("%s is back at its finish after %d steps.", config.out_dir, config.train.steps)
            return folder.finishes()[config.train.steps]

        # Nothing is written until the settings have proved usable, so that a mistake does not tie up out_dir.
        config = with_choices(config, kernels="auto", horizon=config.train.steps)
        logger: Logger = build("logger", config.logger)
        engine = stack.enter_context(closing(launch.engine(config, data)))
        folder = folder or stack.enter_context(RunFolder(launch.new_folder()).claimed())
        config = with_choices(config, kernels=engine.kernels, horizon=config.train.steps)
        config = replace(config, out_dir=str(folder.path))
        stop = stack.enter_context(launch.stop)
        stack.enter_context(seeded_globals(config.seed, "training", 0))
        loop = Loop(config, data, engine, folder, launch)
        _announce(loop, record)

        if finished_at:
            folder.archive_summary(finished_at)
        run_id = record["id"] if record else uuid.uuid4().hex[:12]
        revision = config.command.revision if config.command else latest_revision()
        folder.write_record(
            {
                "id": run_id,
                "data_fingerprint": data.fingerprint,
                "versions": {"sg": version("sg"), "torch": str(torch.__version__)},
                "revision": record["revision"] if record else revision,
                "config": asdict(config),
            }
        )
        logger.start(folder, run_id, asdict(config))
        summary = _train_and_report(loop, logger, show_progress, plot)
        if summary["status"] == "interrupted":
            raise Interrupted(
                stop.signal_number,
                f"Stopped and saved at step {loop.saved_step}. "
                f"The same command with out_dir={folder.path} continues the run.",
            )
        return summary


def _announce(loop: Loop, record: dict[str, Any] | None) -> None:
    config, engine = loop.config, loop.engine
    log.info(
        "%s %s: %s on %s, %s executor, cuts after %s.",
        f"Resuming from step {engine.step} in" if record else "Training in",
        *(config.out_dir, loop.data.name, config.device, engine.executor.name),
        ", ".join(engine.cuts) or "nothing",
    )
    if record and config.train.steps > record["config"]["train"]["steps"]:
        log.info(
            "Extending to %d steps. The learning-rate schedule keeps its horizon of %d steps.",
            *(config.train.steps, config.lr_schedule.horizon),
        )


def _train_and_report(loop: Loop, logger: Logger, show_progress: bool, plot: bool) -> Summary:
    folder = loop.folder
    summary: Summary = {"status": "running", "steps": loop.saved_step, "out_dir": str(folder.path)}
    try:
        folder.write_summary(summary)
        loop.train(logger, show_progress)
        results = {} if loop.stop() else _training_results(loop, plot)
        scores = {} if loop.stop() else _scores(loop)
        if not loop.stop() and is_from_transformers(loop.engine.model):
            _export(loop)
        ending = {"status": "interrupted"} if loop.stop() else {"status": "finished"} | scores | results
        folder.write_summary(summary | {"steps": loop.saved_step} | ending)
        summary = folder.summary() or {}
        return summary
    except BaseException as error:
        status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
        summary |= {"status": status, "steps": loop.saved_step, "error": f"{type(error).__name__}: {error}"}
        with suppress(OSError):  # the disk may be the very trouble
            folder.write_summary(summary)
        raise
    finally:
        logger.finish(summary)


def _export(loop: Loop) -> None:
    if loop.engine.is_sharded:
        log.info(
            "No rank holds the whole model. To export it, save the model of sg.runs.load_trained(%r).",
            str(loop.folder.path),
        )
    else:
        write_pretrained(loop.engine.model, loop.data.tokenizer, loop.folder.path / PRETRAINED)


def _scores(loop: Loop) -> Summary:
    """Of the best step, or else of the last."""
    best = loop.return_to_best()
    row = best or loop.folder.metrics()[-1]
    return {
        **{f"test_{name}": score for name, score in loop.evaluate(loop.data.test).items()},
        **{name: value for name, value in row.items() if name.startswith("val_")},
        **({"best_step": best["step"], "selected_by": loop.selection.metric(best)} if best else {}),
        "weights_sha256": _sha256(loop.engine.model_entries(sorted(loop.engine.model.state_dict()))),
    }


def _training_results(loop: Loop, plot: bool) -> Summary:
    """Draws the pictures too, so that a run marked as finished has them."""
    config, engine, folder = loop.config, loop.engine, loop.folder
    rows, seconds = folder.metrics(), loop.progress.train_seconds
    if plot:
        plot_curves(rows, folder.path / PLOT)
    results = {
        "stopped_early": engine.step < config.train.steps,
        **engine.gauges(),
        "train_loss": rows[-1]["loss"],
        "train_seconds": seconds,
        "wall_seconds": rows[-1]["wall_seconds"],
        "samples_per_second": engine.step * config.train.batch_size / seconds,
        "task": loop.data.task,
        "engine": engine.describe(),
    }
    if isinstance(engine.executor, Distributed) and engine.step > loop.first_step:
        results["link"] = engine.executor.suggest_delay()
    if engine.order.free:
        folder.write_order(engine.order.taken)
    if engine.timeline is not None and engine.step > loop.first_step:
        results["timeline"] = engine.timeline.save(folder.path)
    return results


def weights_sha256(model: torch.nn.Module) -> str:
    """Of the names and bytes of the model's parameters and buffers."""
    return _sha256(sorted(model.state_dict().items()))


def _sha256(entries: Iterable[tuple[str, Any]]) -> str:
    digest = hashlib.sha256()
    for name, value in entries:
        if isinstance(value, torch.Tensor):
            digest.update(name.encode())
            digest.update(value.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()

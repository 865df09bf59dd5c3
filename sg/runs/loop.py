"""The training loop.

At each pause the checkpoint comes first and the step's metrics row second. So a checkpoint at step s goes
with exactly the rows before s, and a run resumed from it carries on at the same line of the loop.

On several ranks a pause drains the pipeline, so rows that need no weights are written while it runs.
"""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import asdict, dataclass, field
from functools import partial
from statistics import fmean
from typing import Any

from tqdm import tqdm

from sg.data import Data, Split
from sg.data.base import Batch
from sg.engine import Engine
from sg.errors import UsageError
from sg.randomness import seeded_globals
from sg.runs import first_steps
from sg.runs.assembly import training_batches
from sg.runs.behaviour import Prober
from sg.runs.checkpoints import (
    checkpoint_at,
    engine_state,
    fitting_weights,
    load_checkpoint,
    load_engine,
    save_checkpoint,
)
from sg.runs.config import Config
from sg.runs.evaluation import Evaluator
from sg.runs.folder import Row, RunFolder
from sg.runs.launch import Launch
from sg.runs.loggers import Logger
from sg.runs.rates import rate_factor
from sg.runs.selection import Selection

log = logging.getLogger(__name__)
_ROWS_BETWEEN_PAUSES = 20
_SAVE_IT = "Keep such state in plain attributes, or in get_extra_state and set_extra_state."


@dataclass
class Progress:
    """What the loop itself must remember over a restart."""

    train_seconds: float = 0.0
    wall_seconds: float = 0.0
    unlogged: dict[str, list[float]] = field(default_factory=dict)


class Loop:
    def __init__(self, config: Config, data: Data, engine: Engine, folder: RunFolder, launch: Launch) -> None:
        self.config, self.data, self.engine, self.folder = config, data, engine, folder
        self._launch, self.stop = launch, launch.stop
        self._evaluator = Evaluator(config, data)
        self._prober = Prober(data, config.train.batch_size, engine.device)
        self.selection = Selection(config.train, [] if data.val is None else self._evaluator.names)
        self.progress = Progress()
        self._first_steps: dict[str, Any] | None = None
        self._records_first_steps = False
        if checkpoint := load_checkpoint(folder):
            self._resume(checkpoint)
        elif first_steps.trains_with_own_code(config) and not engine.order.free:
            self._records_first_steps = True
            start = first_steps.weight_sample(engine)
            self._first_steps = {"arithmetic": self._arithmetic(), "steps": 0, "start": start, "end": start}
        self._logs_in_passing = engine.executor.ranks > 1 and not engine.gauges()
        self.first_step = self.saved_step = engine.step
        self._began = time.perf_counter() - self.progress.wall_seconds

    def train(self, logger: Logger, show_progress: bool) -> None:
        """Go on to `train.steps`, or until asked to stop. Either way the state is saved."""
        engine, train = self.engine, self.config.train
        self.folder.drop_metrics_from(engine.step)
        for earlier in self.folder.metrics():
            self.selection.add(earlier)
        self._best_when_saved = self._best_steps()
        batches = training_batches(self.config, self.data, engine.step)
        hidden = None if show_progress else True  # None: shown on a terminal only
        with tqdm(total=train.steps, initial=engine.step, unit="step", disable=hidden, leave=False) as bar:
            write = partial(self._write, logger, bar)
            while not self.stop():
                row = self._row()
                if self.stop():  # an evaluation may have been cut short
                    break
                if row:
                    if self.selection.add(row) or self.selection.out_of_patience:
                        self._save()
                    write(row)
                if engine.step == train.steps or self.selection.out_of_patience:
                    break
                self._advance(batches, write, logged=row is not None)
                if self._first_steps and self._records_first_steps:
                    self._first_steps |= {"steps": engine.step, "end": first_steps.weight_sample(engine)}
                    self._records_first_steps = engine.step < first_steps.STEPS
                bar.update(engine.step - bar.n)
                if self._is_due(train.checkpoint_every) or engine.step == train.steps:
                    self._save()
        self._save()

    def evaluate(self, split: Split | None) -> dict[str, float]:
        with self._observing():
            return self._evaluator(self.engine, split, self.stop)

    def return_to_best(self) -> Row | None:
        """Ends training. The engine then holds the model of the returned row, or else the last one."""
        best, last = self.selection.best, self.engine.step
        if best is None or best["step"] == last:
            return best
        if self._load(checkpoint_at(self.folder, best["step"])) is None:
            return best
        log.warning("The last step is scored: the best one depends on state that is not saved. %s", _SAVE_IT)
        self._load(checkpoint_at(self.folder, last))
        return None

    def _resume(self, checkpoint: dict[str, Any]) -> None:
        if unsaved := checkpoint.get("python", {}).get("unsaved"):
            raise UsageError(
                f"{self.folder.path} cannot be resumed: training changed {unsaved[0]}, which is not plain "
                f"data and was not saved. {_SAVE_IT}"
            )
        self._first_steps = record = checkpoint.get("first_steps")
        changed = None
        if record and record["steps"] and record["arithmetic"] == self._arithmetic():
            start = deepcopy(engine_state(self.folder, self.engine)) | {"python": self._launch.python_state()}
            restart = partial(self._load, start)
            changed = first_steps.difference(record, self.config, self.data, self.engine, restart)
        if changed := changed or self._load(checkpoint):
            raise UsageError(
                f"{self.folder.path} holds a run of other code: {changed} is not what it was. Undo the edit, "
                f"or choose another out_dir. If nothing was edited, the code has state that is not saved. "
                + _SAVE_IT
            )
        self.progress = Progress(**checkpoint["progress"])

    def _load(self, checkpoint: dict[str, Any]) -> str | None:
        """Returns what does not behave as it did then. Checkpoints of 0.1.0 hold only the engine's state."""
        with fitting_weights(self.folder):
            load_engine(self.folder, checkpoint, self.engine)
        if "python" in checkpoint:
            self._launch.load_python_state(checkpoint["python"])
        if "probe" not in checkpoint:
            return None
        with self._observing(), self.engine.predicting() as forward:
            return self._prober.difference(
                checkpoint["probe"], self.engine.model, self._evaluator.functions, forward
            )

    def _arithmetic(self) -> str:
        return " ".join(sorted({self._prober.arithmetic, *self._launch.other_arithmetics()}))

    @contextmanager
    def _observing(self) -> Iterator[None]:
        """Run the model without a trace in its attributes or in the generators."""
        self._launch.synchronise()
        with self._launch.attributes.preserved(), seeded_globals(self.config.seed, "observing"):
            yield

    def _best_steps(self) -> set[int]:
        return {self.selection.best["step"]} if self.selection.best else set()

    def _write(self, logger: Logger, bar: tqdm, row: Row) -> None:
        self.folder.append_metrics(row)
        logger.log(row)
        bar.set_postfix(loss=row["loss"], refresh=False)
        bar.update(row["step"] - bar.n)

    def _advance(self, batches: Iterator[Batch], write: Callable[[Row], None], logged: bool) -> None:
        first, progress = self.engine.step, self.progress
        began = time.perf_counter() - progress.train_seconds

        def note(since: int, metrics: dict[str, list[float]]) -> None:
            """Only once a later step exists: a checkpoint at `since` must hold what its row is made from."""
            passed = since > first and since % self.config.train.log_every == 0
            if passed:
                write(self._clock(since) | self._means())
            if passed or (since == first and logged):
                progress.unlogged = {}
            progress.train_seconds = time.perf_counter() - began
            for name, values in metrics.items():
                progress.unlogged.setdefault(name, []).extend(values)

        run = partial(self.engine.run, batches, self._steps_to_next_pause(), stop=self.stop)
        if self._logs_in_passing:
            run(on_step=lambda step, metrics: note(step - 1, metrics))
        else:
            reported = run()
            if self.engine.step > first:
                note(first, reported)
        if self.engine.step > first:
            progress.train_seconds = time.perf_counter() - began
        elif not self.stop():
            raise UsageError(f"The training batches ran out at step {first}; they must be endless.")

    def _steps_to_next_pause(self) -> int:
        train, step = self.config.train, self.engine.step
        log_every = train.log_every * (_ROWS_BETWEEN_PAUSES if self._logs_in_passing else 1)
        intervals = (
            log_every,
            train.eval_every,
            train.diagnose_every,
            train.checkpoint_every,
            first_steps.STEPS * self._records_first_steps,
        )
        return min(train.steps - step, *(every - step % every for every in intervals if every))

    def _is_due(self, every: int) -> bool:
        return every > 0 and self.engine.step % every == 0

    def _row(self) -> Row | None:
        engine, train = self.engine, self.config.train
        validates = self._is_due(train.eval_every) or engine.step == train.steps
        diagnoses = self._is_due(train.diagnose_every)
        if engine.step == 0 or not (validates or diagnoses or self._is_due(train.log_every)):
            return None
        scores = self.evaluate(self.data.val) if validates else {}
        row = self._clock(engine.step) | {f"val_{name}": score for name, score in scores.items()}
        row |= engine.gauges()
        if diagnoses:
            with self._observing():
                row |= engine.diagnose(*next(training_batches(self.config, self.data, engine.step)))
        return row | self._means()

    def _clock(self, step: int) -> Row:
        return {
            "step": step,
            "train_seconds": self.progress.train_seconds,
            "wall_seconds": time.perf_counter() - self._began,
            "lr_factor": rate_factor(self.config.lr_schedule, step - 1),
        }

    def _means(self) -> Row:
        return {name: fmean(values) for name, values in self.progress.unlogged.items() if values}

    def _save(self) -> None:
        step = self.engine.step
        if step == self.saved_step:
            return
        self.progress.wall_seconds = time.perf_counter() - self._began
        with self._observing(), self.engine.predicting() as forward:
            probe = self._prober.probe(self.engine.model, self._evaluator.functions, forward)
        state = {
            **engine_state(self.folder, self.engine),
            "progress": asdict(self.progress),
            "python": self._launch.python_state(),
            "probe": probe,
            "first_steps": self._first_steps,
        }
        # If this checkpoint is damaged, the run goes on from the one before, and needs that one's best.
        save_checkpoint(self.folder, step, state, self._best_steps() | self._best_when_saved)
        self._best_when_saved = self._best_steps()
        self.saved_step = step

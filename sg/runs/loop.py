"""The training loop.

At each pause the checkpoint comes first and the step's metrics row second. So a checkpoint at step s goes
with exactly the rows before s, and a run resumed from it carries on at the same line of the loop.

On several ranks a pause drains the pipeline, so rows that need no weights are written while it runs.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from functools import partial
from statistics import fmean

from tqdm import tqdm

from sg.data import Data
from sg.data.base import Batch
from sg.engine import Engine
from sg.errors import UsageError
from sg.runs.assembly import training_batches
from sg.runs.checkpoints import load_checkpoint, save_checkpoint
from sg.runs.config import Config
from sg.runs.evaluation import Evaluator
from sg.runs.folder import Row, RunFolder
from sg.runs.loggers import Logger
from sg.runs.rates import rate_factor

_ROWS_BETWEEN_PAUSES = 20


@dataclass
class Progress:
    """What the loop itself must remember over a restart."""

    train_seconds: float = 0.0
    wall_seconds: float = 0.0
    unlogged: dict[str, list[float]] = field(default_factory=dict)


class Loop:
    def __init__(
        self, config: Config, data: Data, engine: Engine, folder: RunFolder, stop: Callable[[], bool]
    ) -> None:
        self.config, self.data, self.engine, self.folder, self.stop = config, data, engine, folder, stop
        self.evaluate = Evaluator(config, data.task)
        self.progress = Progress()
        if checkpoint := load_checkpoint(folder):
            engine.load_state_dict(checkpoint["engine"])
            self.progress = Progress(**checkpoint["progress"])
        self._logs_in_passing = engine.executor.ranks > 1 and not engine.gauges()
        self.first_step = self.saved_step = engine.step
        self._began = time.perf_counter() - self.progress.wall_seconds

    def train(self, logger: Logger, show_progress: bool) -> None:
        """Go on to `train.steps`, or until asked to stop. Either way the state is saved."""
        engine, train = self.engine, self.config.train
        self.folder.drop_metrics_from(engine.step)
        batches = training_batches(self.config, self.data, engine.step)
        hidden = None if show_progress else True  # None: shown on a terminal only
        with tqdm(total=train.steps, initial=engine.step, unit="step", disable=hidden, leave=False) as bar:
            write = partial(self._write, logger, bar)
            while not self.stop():
                row = self._row()
                if self.stop():  # an evaluation may have been cut short
                    break
                if row:
                    write(row)
                if engine.step == train.steps:
                    break
                self._advance(batches, write, logged=row is not None)
                bar.update(engine.step - bar.n)
                if self._is_due(train.checkpoint_every) or engine.step == train.steps:
                    self._save()
        self._save()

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
        intervals = (log_every, train.eval_every, train.diagnose_every, train.checkpoint_every)
        return min(train.steps - step, *(every - step % every for every in intervals if every))

    def _is_due(self, every: int) -> bool:
        return every > 0 and self.engine.step % every == 0

    def _row(self) -> Row | None:
        engine, train = self.engine, self.config.train
        validates = self._is_due(train.eval_every) or engine.step == train.steps
        diagnoses = self._is_due(train.diagnose_every)
        if engine.step == 0 or not (validates or diagnoses or self._is_due(train.log_every)):
            return None
        scores = self.evaluate(engine, self.data.val, self.stop) if validates else {}
        row = self._clock(engine.step) | {f"val_{name}": score for name, score in scores.items()}
        row |= engine.gauges()
        if diagnoses:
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
        state = {"engine": self.engine.state_dict(), "progress": asdict(self.progress)}
        save_checkpoint(self.folder, step, state)
        self.saved_step = step

"""Recurrent DNI (Jaderberg et al. 2017), and the two baselines that it lies between."""

import copy
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sg.errors import UsageError, unknown
from sg.losses import IGNORED_LABEL
from sg.methods.base import Method, Result, Worker, forward_op
from sg.partition.probe import untouched
from sg.predictors import PredictorSpec
from sg.predictors.cut_predictor import CutPredictor
from sg.python_state.reach import Unwatched
from sg.recurrent import Recurrent, WindowEdge, upcoming_targets
from sg.recurrent.curriculum import FIRST_SYMBOL, TASKS, Level
from sg.recurrent.predictors import CUT
from sg.replay.forms import form
from sg.stages.recorder import RECORDER, Gradients, in_python
from sg.stages.schedule import Plan, PlanContext
from sg.stages.stage import Stage
from sg.trees import call_with, map_tensors, tensors_in


@dataclass
class RecurrentDNI(Method):
    """Trains a `Recurrent` model with one update for each `window` steps. `WindowEdge` explains the settings.

    Without `synthetic` it is truncated BPTT, and with `window=None` full BPTT. A batch of plain inputs holds
    whole episodes. With inputs `(x, ends)`, episodes end only where marked, and go on into the next batch.
    """

    window: int | None = 4
    synthetic: bool = True
    predictor: PredictorSpec = "auto"
    predictor_lr_factor: float = 1.0
    lookahead: int = 1
    positions: int = 1
    scale: float = 1.0
    scale_target: bool = True
    auxiliary: float = 0.0
    curriculum: str | None = None

    def __post_init__(self) -> None:
        if self.window is not None and (not isinstance(self.window, int) or self.window < 1):
            raise UsageError(f"A window is at least 1 whole step, or null for full BPTT, not {self.window}.")
        if self.predictor_lr_factor < 0:
            raise UsageError("predictor_lr_factor cannot be negative.")
        if self.curriculum not in (None, *TASKS):
            raise unknown("curriculum", str(self.curriculum), TASKS)

    def workers(self, stages: Sequence[Stage], example: tuple[Any, Any]) -> list[Worker]:
        recurrent_model(stages)
        worker = RecurrentWorker(stages[0], self, example)
        require_mean_loss(stages, example)
        return [worker]

    def plan(self, context: PlanContext) -> Plan:
        return (forward_op(context, 0, "train"),)


def recurrent_model(stages: Sequence[Stage]) -> Recurrent:
    if len(stages) > 1:
        raise UsageError("The recurrent method cuts time, not layers. Set injection.after=[] (after=[]).")
    if not isinstance(stages[0].module, Recurrent):
        raise UsageError("The recurrent method needs an sg.recurrent.Recurrent model, such as model=rnn.")
    return stages[0].module


def labels_in_each_step(model: Recurrent, labels: Tensor, steps: int) -> list[int]:
    if not model.every_step:
        return [0] * (steps - 1) + [len(labels)]
    if labels.shape[1:2] != (steps,):
        raise UsageError(f"The labels need an entry for each of {steps} steps, not {tuple(labels.shape)}.")
    # Asked first, since a CPU graph can follow a yes or no, and no other reading.
    if labels.is_floating_point() or (labels.ndim == 2 and (labels != IGNORED_LABEL).all()):
        return [len(labels)] * steps
    return (labels != IGNORED_LABEL).sum(0).tolist()


def require_mean_loss(stages: Sequence[Stage], example: tuple[Any, Any]) -> None:
    """A sum doubles when the batch is repeated."""
    loss, (output, labels) = stages[-1].task_loss, example
    with (
        torch.no_grad(),
        untouched(nn.ModuleList(each.module for each in stages), stages[-1].loss, training=False),
    ):
        for stage in stages:
            output = call_with(stage.module, output) if stage.index == 0 else stage.module(output)
        once, twice = (
            loss(output, labels),
            loss(*map_tensors(lambda each: torch.cat([each, each]), (output, labels))),
        )
    if once and torch.isclose(twice, 2 * once, rtol=1e-2):
        raise UsageError(
            "This method weighs each window by its share of the labels, so the loss must be a mean."
        )


class _Progress(Unwatched):
    """A curriculum's level changes with every batch, but a graph depends only on its episodes' size."""

    level: Level | None = None


class RecurrentWorker(Worker):
    def __init__(self, stage: Stage, method: RecurrentDNI, example: tuple[Any, Any]) -> None:
        self._progress = _Progress()
        super().__init__(stage)
        self.model, self.method = recurrent_model([stage]), method
        (inputs, ends), labels = _with_ends(example[0]), example[1]
        with torch.no_grad(), untouched(self.model, training=False):
            outputs = self.model(inputs, ends).shape[-1]
        if ends is not None and not self.model.every_step:
            raise UsageError("With marked episode ends, the model must be read out at every step.")
        if method.curriculum:
            if ends is not None or inputs.is_floating_point() or inputs.min() < FIRST_SYMBOL:
                raise UsageError("A curriculum builds its episodes from data=symbols.")
            self._set_level(Level(method.curriculum))
        self.edge = WindowEdge(
            self.model.initial_state(len(inputs)),
            batch_axis=self.model.batch_axis,
            predictor=method.predictor if method.synthetic and method.window else None,
            num_classes=None if labels.is_floating_point() else outputs,
            seed=stage.part.settings.seed,
            **{name: getattr(method, name) for name in _EDGE_SETTINGS},
        )
        if self.edge.predictors is not None:
            # An optimiser each, since a window updates only one position's predictor.
            for name, module in self.edge.predictors.named_modules():
                if isinstance(module, CutPredictor):
                    stage.add(name, module, method.predictor_lr_factor)
        # The first window cannot show whether a later one draws, so every window is seeded.
        stage.part.uses_rng |= {"forward": True, "backward": True}

    @property
    def memory(self) -> dict[str, Any]:
        level = self._progress.level
        return ({"level": asdict(level)} if level else {}) | (
            {"carried": self.carried} if self.carried else {}
        )

    @memory.setter
    def memory(self, memory: dict[str, Any]) -> None:
        self.carried: dict[str, Any] = memory.get("carried", {})
        if "level" in memory:
            self._set_level(Level(**memory["level"]))

    def train(self, step: int, **message: Any) -> Result:
        if self.stage.part.settings.overlaps and (recorder := RECORDER.get()):
            recorder.refuse("the batch before may leave a state, which only executor=serial waits for")
        value, labels = message["batch"]
        inputs, ends = _with_ends(value)
        if (level := self._progress.level) is None:
            counts = labels_in_each_step(self.model, labels, inputs.shape[self.model.time_axis])
            return {"metrics": self._through_windows(step, inputs, labels, ends, counts)}
        metrics = self._through_windows(step, *level.episode(inputs), None, level.labels_in_each_step(inputs))
        self._longest = inputs.shape[1]
        in_python(self._advance, [metrics["loss"]])
        return {"metrics": metrics}

    def gauges(self) -> dict[str, float]:
        return {"solved_length": self._progress.level.solved} if self._progress.level else {}

    def _advance(self, losses: Gradients) -> Gradients:
        level, (loss,) = self._progress.level, losses
        assert level is not None and loss is not None
        self._set_level(level.after(loss.item(), self._longest))
        return ()

    def _set_level(self, level: Level) -> None:
        self._progress.level = level
        self._length, self._repeats = level.length, level.repeats  # where the guard sees them

    def _carry(self, carried: dict[str, Any]) -> None:
        """Into the same tensors where it can, so that a graph can do it."""
        if form(carried) != form(self.carried):
            if carried or self.carried:
                self.carried = carried
            return
        for old, new in zip(tensors_in(self.carried), tensors_in(carried), strict=True):
            old.copy_(new)

    def _through_windows(
        self, step: int, inputs: Tensor, labels: Tensor, ends: Tensor | None, counts: Sequence[int]
    ) -> dict[str, Tensor]:
        steps = len(counts)
        edges = [*range(0, steps, self.method.window or steps)[1:], steps]
        total = max(1, sum(counts))
        upcoming = self._upcoming(labels, edges, ends)
        # What the windows leave on it is this batch's alone, so whole episodes change no lasting state.
        edge = copy.copy(self.edge)

        def window(index: int, start: int, stop: int) -> Tensor:
            marks = None if ends is None else ends[:, start:stop]
            state = edge.enter(self.model.initial_state(len(inputs)))
            piece = inputs.narrow(self.model.time_axis, start, stop - start)
            features, state = self.model.unroll(piece.clone(), state, marks)
            loss = None
            if count := sum(counts[start:stop]):
                wanted = labels[:, start:stop] if self.model.every_step else labels
                loss = self.stage.loss(self.model.read(features), wanted) * (count / total)
            return edge.leave(
                state,
                loss,
                upcoming=None if upcoming is None else upcoming[index],
                ends=stop == steps if marks is None else marks,
                position=index,
                term_weight=self.stage.loss_scale / total,
            )

        edge.carried = self.carried
        losses, measures = [], defaultdict(list)
        for index, (start, stop) in enumerate(pairwise([0, *edges])):
            key = step, index  # for the random numbers, which must differ between windows
            losses.append(self._update(key, self.stage.part.call(key, window, index, start, stop)))
            for name, value in edge.measures.items():
                measures[f"cut/{CUT}/{name}"].append(value)
        self._carry(edge.carried if "state" in edge.carried else {})
        means = {name: torch.stack(values).mean() for name, values in measures.items()}
        return {"loss": torch.stack(losses).sum(), **means}

    def _update(self, key: tuple[int, int], loss: Tensor) -> Tensor:
        model, *helpers = self.stage.parts
        helper_parameters = [parameter for part in helpers for parameter in part.learner.parameters]
        model_grads, helper_grads = model.gradients(key, [loss], None, helper_parameters)
        found = iter([*model_grads, *helper_grads])
        for part in self.stage.parts:
            gradients = [next(found) for _ in part.learner.parameters]
            if any(gradient is not None for gradient in gradients):
                part.learner.apply(gradients)
        return loss.detach()

    def _upcoming(self, labels: Tensor, edges: Sequence[int], ends: Tensor | None) -> Tensor | None:
        if self.edge.predictors is None or not self.edge.predictors.lookahead:
            return None
        if not self.model.every_step:
            labels = F.pad(labels.reshape(-1, 1), (edges[-1] - 1, 0), value=IGNORED_LABEL)
        return upcoming_targets(labels, edges, self.method.lookahead, ends)


_EDGE_SETTINGS = ("lookahead", "positions", "scale", "scale_target", "auxiliary")


def _with_ends(inputs: Any) -> tuple[Tensor, Tensor | None]:
    if isinstance(inputs, Mapping):
        return inputs["inputs"], inputs.get("ends")
    if isinstance(inputs, Tensor):
        return inputs, None
    return inputs[0], inputs[1] if len(inputs) > 1 else None

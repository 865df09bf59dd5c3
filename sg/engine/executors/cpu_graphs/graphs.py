"""Decides how each batch runs: eagerly, eagerly while it is recorded, or from its recording."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from sg import torch_internals
from sg.engine.executors.cpu_graphs.program import Program, condition, programs
from sg.engine.executors.cpu_graphs.recording import Recording
from sg.engine.job import Job, Messages, Metrics, Tick
from sg.errors import StageError
from sg.replay.forms import form, in_function_mode, surroundings
from sg.replay.watch import Unrecordable, first_line
from sg.stages.schedule import Op, Task
from sg.trees import tensors_in

PATIENCE = 8
"""How often a kind of batch must come before it is recorded. It doubles while recordings do not pay."""
_STEPS_THAT_PAY = 64
_RECORDINGS = 2
_MAX_RECORDED, _MAX_COUNTED = 16, 256


@dataclass
class _Kind:
    """Batches of one form under one plan."""

    seen: int = 0
    recordings: list[Recording] = field(default_factory=list)
    programs: dict[Op, Program] | None = None
    refused: bool = False
    condition: Callable[[Any], bool] | None = None
    """Whether a batch takes the recorded branches, as on whether it has any padding."""
    otherwise: "_Kind | None" = None

    def taken_by(self, batch: Any) -> "_Kind":
        if self.condition is None or self.condition(batch):
            return self
        self.otherwise = self.otherwise or _Kind()
        return self.otherwise.taken_by(batch)


class CpuGraphs:
    def __init__(self, enabled: bool = True) -> None:
        self.replayed = self._replayed_before = 0
        self.reason = "no plan and batch shape has yet come often enough" if enabled else "graphs are off"
        if enabled and (obstacle := torch_internals.CPU_GRAPHS.obstacle):
            enabled, self.reason = False, obstacle
        self._enabled, self._patience = enabled, PATIENCE
        self._kinds: dict[Hashable, _Kind] = {}
        self._recorded, self._replaying = 0, False
        self._changes: int | None = None
        """The guard's count when recording began."""
        self._computes: dict[Task, Any] = {}
        self.reruns_the_model = False
        """Whether an operation with a lag, which always runs eagerly, has run a forward pass."""

    def describe(self) -> dict[str, Any]:
        return {"graph_steps": self.replayed, "eager": None if self._replaying else self.reason}

    def admit(self, job: Job, tick: Tick) -> bool:
        """Call this for each tick, after the guard's check and before any task. True if it is replayed."""
        tasks = [task for task in tick.tasks if not task.op.lag]
        if not self._enabled or not tasks or not tick.messages or job.free_running:
            return False
        if self._changes not in (None, job.guard.code_changes):
            self._forget(f"Python-side state keeps changing: {job.guard.latest_change}")
        plan, batch = job.plan_of(tasks[0].batch), next(iter(tick.messages.values()))
        key = plan, form(batch), surroundings()
        if len(self._kinds) >= _MAX_COUNTED and key not in self._kinds:
            self._kinds = {key: kind for key, kind in self._kinds.items() if kind.recordings}
        kind = self._kinds.get(key) or self._kinds.setdefault(key, _Kind())
        kind = kind.taken_by(batch)
        kind.seen += 1
        if kind.programs is None and not kind.refused and kind.seen > self._patience:
            try:
                self._advance(job, kind, tasks, batch)
            except Exception as error:  # whatever keeps a step from being recorded, it can run eagerly
                kind.refused, kind.recordings, self.reason = True, [], first_line(error)
                self._replaying = False
            kind = kind.taken_by(batch)  # it may have got its condition only now
        if kind.programs is not None:
            self.replayed, self._replaying = self.replayed + 1, True
            for task in tasks:
                self._computes[task] = partial(_replay, job, kind.programs[task.op], batch[1])
        return kind.programs is not None

    def perform(self, job: Job, task: Task, inputs: Sequence[Any]) -> Messages:
        if not task.op.lag:
            return job.perform(task, inputs, self._computes.pop(task, None))
        stage = job.workers[task.op.stage].stage
        before = stage.forward_passes
        messages = job.perform(task, inputs)
        self.reruns_the_model |= task.op.slack is None and stage.forward_passes != before
        return messages

    def _advance(self, job: Job, kind: _Kind, tasks: Sequence[Task], batch: Any) -> None:
        if len(kind.recordings) < _RECORDINGS:
            if not kind.recordings:
                self._recorded += 1
            if self._recorded > _MAX_RECORDED and not kind.recordings:
                raise Unrecordable(f"there are more than {_MAX_RECORDED} plans and batch shapes")
            if any(each.requires_grad for each in tensors_in(batch)):
                raise Unrecordable("the batch requires a gradient")
            if torch.is_anomaly_enabled() or in_function_mode():
                raise Unrecordable("anomaly detection or a function mode is on")
            state, self._changes = job.guard.complete(), job.guard.code_changes
            for worker in job.workers:
                if obstacle := job.guard.obstacle(worker.stage.index):
                    raise Unrecordable(obstacle)
            recording = Recording(job.plan_of(tasks[0].batch), state)
            kind.recordings.append(recording)
            self._computes |= dict.fromkeys(tasks, partial(recording.compute, job))
        elif all(each.complete for each in kind.recordings):
            first, second = kind.recordings
            if obstacle := first.obstacle or second.obstacle:
                raise Unrecordable(obstacle)
            had_condition, kind.condition = kind.condition is not None, condition(first)
            if first.records == second.records:
                kind.programs = programs(first)
            elif first.conditions != second.conditions and not had_condition:
                kind.recordings.pop()
            else:
                raise Unrecordable("the work differs from batch to batch")

    def _forget(self, reason: str) -> None:
        self._kinds, self._changes, self._recorded = {}, None, 0
        paid = self.replayed - self._replayed_before >= _STEPS_THAT_PAY
        self._patience, self._replayed_before = PATIENCE if paid else 2 * self._patience, self.replayed
        self.reason, self._replaying = reason, False


def _replay(
    job: Job, program: Program, labels: Any, task: Task, inputs: Sequence[Any]
) -> tuple[Messages, Metrics]:
    stage = job.workers[task.op.stage].stage
    try:
        try:
            return program(task, inputs)
        except RuntimeError:
            for site in stage.sites if isinstance(labels, torch.Tensor) else ():
                site.explain(labels)
            raise
    except Exception as error:
        # The interpreter puts a traceback of its own first.
        cause = str(error).strip().rpartition("\n")[2]
        raise StageError(f"{stage.name} failed at step {task.batch + 1}. {cause}") from error

"""A recorded batch, as one program for each of its operations."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from sg.engine.executors.cpu_graphs.recording import Recording, Segment, Update
from sg.engine.job import Messages, Metrics
from sg.replay.script import names_in, scripted, scripted_for
from sg.replay.watch import Name
from sg.stages.part import seeded_call
from sg.stages.schedule import BATCH, Op, Task
from sg.trees import tensors_in, with_tensors

Values = dict[Name, Tensor]
Piece = Callable[[Values, int], None]


@dataclass(slots=True)
class Program:
    """Between two programs, a message is just the tensors that its reader and those after it will use."""

    held: Values
    batch: list[Name]
    pieces: list[tuple[Piece, list[Name]]]
    """Each with the tensors that are done with after it."""
    sends: dict[tuple[str, int], list[Name]]
    late: dict[tuple[str, int], list[Name]]
    shells: dict[tuple[str, int], Any]
    metrics: dict[str, Name]

    def __call__(self, task: Task, inputs: Sequence[Any]) -> tuple[Messages, Metrics]:
        values = self.held.copy()
        for kind, message in zip(task.op.reads, inputs, strict=True):
            values.update(zip(self.batch, tensors_in(message), strict=True) if kind == BATCH else message)
        for piece, finished in self.pieces:
            piece(values, task.batch)
            for name in finished:
                del values[name]
        messages: Messages = {}
        for (kind, stage), names in self.sends.items():
            messages[kind, stage, task.batch] = {name: values[name] for name in names}
        for (kind, stage), names in self.late.items():
            messages[kind, stage, task.batch] = with_tensors(
                self.shells[kind, stage], map(values.__getitem__, names)
            )
        return messages, {metric: values[name] for metric, name in self.metrics.items()}


def programs(recording: Recording) -> dict[Op, Program]:
    """Built from the last operation to the first, since each gives only what a later one wants."""
    built: dict[Op, Program] = {}
    wanted: dict[tuple[str, int], list[Name]] = {}
    for op in reversed([op for op in recording.plan if not op.lag]):
        record = recording.records[op]
        sends = {channel: wanted[channel] for channel in op.writes if channel not in record.late}
        live = set(names_in([sends, record.late, record.metrics]))
        pieces = []
        for piece in reversed(_joined(record.pieces)):
            after = set(live)
            run, made = _update(piece, live) if isinstance(piece, Update) else _kernels(piece, live)
            if run is not None:
                pieces.append((run, list((live | made) - after)))
        held = {name: recording.held[name] for name in live if name in recording.held}
        live -= {*held, *record.batch}
        for kind, known in zip(op.reads, record.arrivals, strict=True):
            wanted[kind, op.stage] = list(live & known)
            live -= known
        built[op] = Program(
            held, record.batch, pieces[::-1], sends, record.late, record.shells, record.metrics
        )
    return built


def condition(recording: Recording) -> Callable[[Any], bool] | None:
    """Whether Python would take the recorded branches on a batch. None if it took none."""
    if not (expected := recording.conditions):
        return None
    live, calls = set(expected), []
    for call in reversed(recording.from_batch.calls):
        if call.kernel._schema.is_mutable or not live.isdisjoint(names_in(call.results)):
            live.update(names_in(call.arguments))
            calls.append(call)
    readers = [record.batch for record in recording.records.values() if record.batch]
    function = scripted(calls[::-1], [name for names in readers for name in names], list(expected))
    values = list(expected.values())

    def holds(batch: Any) -> bool:
        try:
            return list(map(bool, function(*tensors_in(batch) * len(readers)))) == values
        except RuntimeError:  # a call that an earlier branch would have skipped
            return False

    return holds


def _joined(pieces: Sequence[Segment | Update]) -> list[Segment | Update]:
    joined: list[Segment | Update] = []
    for piece in pieces:
        last = joined[-1] if joined else None
        if isinstance(piece, Segment) and isinstance(last, Segment) and not (piece.seeds or last.seeds):
            joined[-1] = Segment(last.calls + piece.calls)
        else:
            joined.append(piece)
    return joined


def _update(update: Update, live: set[Name]) -> tuple[Piece, set[Name]]:
    function, given, made = update
    live.difference_update(made)
    live.update(names_in(given))

    def run(values: Values, _: int) -> None:
        results = function([None if name is None else values[name] for name in given])
        for name, result in zip(made, results, strict=True):
            if name is not None and result is not None:
                values[name] = result

    return run, set(names_in(made))


def _kernels(segment: Segment, live: set[Name]) -> tuple[Piece | None, set[Name]]:
    """The piece and what it makes."""
    if (script := scripted_for(segment.calls, live)) is None:
        return None, set()
    (function, takes, gives), seeds = script, segment.seeds

    def run(values: Values, batch: int) -> None:
        values.update(zip(gives, function(*map(values.__getitem__, takes)), strict=True))

    def run_seeded(values: Values, batch: int) -> None:
        assert seeds is not None
        with seeded_call(*seeds, batch):
            run(values, batch)

    return run_seeded if seeds else run, set(gives)

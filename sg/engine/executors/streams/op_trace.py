"""Traces real, eager steps to learn whether a graph could stand in for them."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from sg.engine.executors.streams.buffers import empty_buffers
from sg.engine.executors.streams.cuda import Cuda
from sg.engine.job import Job, Messages, Metrics
from sg.python_state.generators import generator_state
from sg.randomness import generator_states
from sg.replay.forms import WatchedNumber, form
from sg.stages.part import Part, seeded_call
from sg.stages.schedule import Task
from sg.stages.stage import Stage
from sg.torch_internals import TorchDispatchMode
from sg.trees import tensors_in

aten = torch.ops.aten
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_CUDNN_RNN_DROPOUT = 11


@dataclass
class OpTrace:
    """One run of an operation. Two traces are equal if one graph could have done both."""

    inputs: Hashable
    calls: list[Hashable] = field(default_factory=list)
    rng_calls: list[tuple[Part, str]] = field(default_factory=list)
    """The part and phase of each seeded call that draws."""
    metrics: dict[str, torch.dtype] = field(default_factory=dict)
    input_templates: list[Any] = field(default_factory=list, compare=False)
    """The inputs, with tensors that hold no memory."""
    eager_reason: str | None = field(default=None, compare=False)


def trace_op(cuda: Cuda, job: Job, task: Task, inputs: Sequence[Any]) -> tuple[Messages, Metrics, OpTrace]:
    worker = job.workers[task.op.stage]
    trace = OpTrace(form(inputs), input_templates=empty_buffers(list(inputs), "meta"))
    tracer, batch_index = _Tracer(cuda, trace, worker.stage.part.device), WatchedNumber(task.batch)

    @contextmanager
    def recording_rng(part: Part, phase: str, batch: object) -> Iterator[None]:
        tracer.rng_allowed = part.uses_rng.get(phase, True)
        if tracer.rng_allowed:
            trace.rng_calls.append((part, phase))
            batch_index.used |= batch is not batch_index
        with seeded_call(part, phase, batch):
            yield
        tracer.rng_allowed = False

    guard, stage = job.guard, task.op.stage
    changes, generators = guard.changes_of[stage], generator_state()
    with worker.stage.part.settings.seeded_by(recording_rng), tracer:
        messages, metrics = job.compute(Task(task.op, batch_index), inputs)
    trace.metrics = {name: value.dtype for name, value in metrics.items()}
    if batch_index.used:
        trace.eager_reason = f"its '{task.op.name}' depends on the batch's number"
    if not all(
        cuda.is_on_device(each) and not each.is_sparse for each in tensors_in((inputs, messages, metrics))
    ):
        trace.eager_reason = "a message holds a sparse tensor, or one on the host"
    guard.poll()
    if guard.changes_of[stage] != changes:
        trace.eager_reason = f"it changes Python-side state: {guard.last_change[stage]}"
    if generators != generator_state():
        trace.eager_reason = "it draws random numbers in Python"
    trace.eager_reason = _stage_eager_reason(worker.stage) or trace.eager_reason or guard.obstacle(stage)
    if guard.complete().trusts_a_library:
        trace.eager_reason = trace.eager_reason or "models of transformers get graphs only on a CPU"
    return dict(zip(task.outputs, messages.values(), strict=True)), metrics, trace


def _stage_eager_reason(stage: Stage) -> str | None:
    for part in stage.parts:
        if not part.learner.capturable:
            return f"its optimiser ({type(part.learner.optimizer).__name__}) is not capturable"
        if part.learner.has_parameter_hooks:
            return "a parameter has hooks, which a graph would not call"
        if part.uses_rng.get("backward"):
            return "its backward pass recomputes or draws random numbers"
    return None


class _Tracer(TorchDispatchMode):
    def __init__(self, cuda: Cuda, trace: OpTrace, device: torch.device) -> None:
        super().__init__()
        self._is_on_device, self._trace, self._device = cuda.is_on_device, trace, device
        self.rng_allowed = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # The tag alone proves nothing: attention has it even without dropout.
        checks = torch.Tag.nondeterministic_seeded in func.tags and not self.rng_allowed
        before = generator_states(self._device) if checks else []
        result = func(*args, **kwargs)
        if checks and not all(map(torch.equal, before, generator_states(self._device))):
            self._trace.eager_reason = f"it draws random numbers outside a seeded forward pass ({func})"
        if func.namespace != "profiler":
            self._trace.calls.append((func, form((args, kwargs))))
            self._trace.eager_reason = self._trace.eager_reason or self._eager_reason(
                func, args, kwargs, result
            )
        return result

    def _eager_reason(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> str | None:
        given, made = tensors_in((args, kwargs)), tensors_in(result)
        on_device = [self._is_on_device(each) for each in (*given, *made)]
        kind = func.overloadpacket
        if kind in _INDEXING:
            if any(each.dtype in (torch.bool, torch.uint8) for each in tensors_in(args[1])):
                return f"it indexes with a mask, so a shape depends on the data ({func})"
        elif torch.Tag.dynamic_output_shape in func.tags and kwargs.get("output_size") is None:
            return f"a shape depends on the data ({func})"
        if torch.Tag.data_dependent_output in func.tags and any(on_device):
            return f"it reads a tensor on the host ({func})"
        copies = kind in (aten._to_copy, aten.copy_) and len(set(on_device)) > 1
        if copies or (kind is aten.lift_fresh and any(on_device)):
            return f"it copies between the host and the device ({func})"
        changes = func._schema.is_mutable or torch.Tag.nondeterministic_seeded in func.tags
        if changes and on_device and not on_device[0]:
            return f"it computes on the host ({func})"
        if kwargs.get("generator") is not None or (kind is aten._cudnn_rnn and args[_CUDNN_RNN_DROPOUT]):
            return f"it draws from a generator of its own ({func})"
        return None

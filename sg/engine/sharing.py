"""Foresees what the stages share with each other and with the caller, before it first matters."""

from collections.abc import Collection, Hashable, Iterator
from typing import Any

from torch import Tensor, nn

from sg.engine.guard import Guard
from sg.errors import UsageError
from sg.python_state.footprint import Footprint
from sg.torch_internals import TorchDispatchMode
from sg.trees import tensors_in


def callers_share(guard: Guard, kind: str, caller: Any, changed: Collection[Hashable]) -> str | None:
    """Why the caller's code must not run beside the stages. `changed` has the places that they change.

    Its changes to Python's objects are no reason, since they can be taken back, unless it is `on_step`: that
    is called when later batches have begun.
    """
    footprint = Footprint([caller])
    if guard.holds_any(footprint.modules):
        return f"the {kind} uses the model"
    for place in guard.places_in(footprint):
        name = f"'{place.attribute}'" if place.attribute.isidentifier() else "an object"
        if isinstance(place.holder, Tensor):
            return f"the {kind} uses a tensor that a stage holds"
        if place.key in changed:
            return f"the {kind} uses {name}, which a stage changes"
        is_container = isinstance(place.holder, dict | list | set) and not place.has_attributes
        if kind == "on_step" and (is_container or footprint.writes(place)):
            return f"the on_step may change {name}, which a stage can read"
    return None


def stages_shares(guard: Guard, changed: set[Hashable]) -> Iterator[tuple[Collection[int], str]]:
    """Stages whose code looks as if it leaves state for others, and why. Adds the places to `changed`."""
    for change in guard.written_places():
        changed.add(change.place.key)
        if len(stages := guard.stages_reading(change)) > 1:
            yield stages, f"a stage may change {change.name}, which another can read"
    for stage in range(len(guard.workers)):
        if guard.mentions(stage).draws_in_python:
            yield {0, stage}, "a stage may draw from the generator of Python or NumPy"


class RemoteWeights(TorchDispatchMode):
    """Refuses the caller's use of tensors whose current values are on another rank."""

    def __init__(self, guard: Guard, own: set[int], kind: str) -> None:
        super().__init__()
        self._kind, self._trained, self._read = kind, set[int](), set[int]()
        for change in guard.tensors():
            tensor, readers = change.place.holder, set(guard.stages_reading(change))
            if isinstance(tensor, nn.Parameter) and tensor.requires_grad and own.isdisjoint(readers):
                self._trained.add(_address(tensor))
            # Every rank calls the schedule.
            if readers - own and kind != "lr_schedule":
                self._read.add(_address(tensor))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        used = set(map(_address, tensors_in((args, kwargs)))) - {0}
        written = map(_address, tensors_in(args[:1])) if func._schema.is_mutable else ()
        if used & self._trained or (used & self._read).intersection(written):
            raise UsageError(
                f"The {self._kind} uses a tensor of a stage on another rank. Do that between calls of run, "
                "inside engine.evaluating() and on every rank, or train in one process."
            )
        return func(*args, **(kwargs or {}))


def _address(tensor: Tensor) -> int:
    return 0 if tensor.is_sparse else tensor.untyped_storage().data_ptr()

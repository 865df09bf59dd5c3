"""Which stage each module runs in, and which stages use each parameter and buffer."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, MutableMapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sg import torch_internals
from sg.errors import UsageError
from sg.partition.probe import TRIAL_ATTEMPTS, fresh_copy, untouched, whole_graph
from sg.partition.submodel import Finish
from sg.partition.tensor_calls import METADATA, values_read
from sg.trees import call_with, tensors_in


@dataclass
class Ownership:
    first_stage: dict[nn.Module, int] = field(default_factory=dict)
    last_stage: dict[nn.Module, int] = field(default_factory=dict)
    """In which stages a module's calls begin and end. Its own cut comes after the end."""
    readers: dict[Tensor, set[int]] = field(default_factory=lambda: defaultdict(set))
    trainers: dict[Tensor, set[int]] = field(default_factory=lambda: defaultdict(set))
    """Those of the readers whose use carries a gradient."""
    owner: dict[Tensor, int] = field(default_factory=dict)

    def shared_weights(self) -> dict[Tensor, set[int]]:
        """The trainable parameters that a stage other than their owner reads, with all their readers."""
        return {
            each: stages for each, stages in self.readers.items() if each.requires_grad and len(stages) > 1
        }


def find_ownership(model: nn.Module, cuts: Sequence[str], inputs: Any, finish: Finish) -> Ownership:
    """From a pass in training mode that meets every cut, and then one in eval mode, which drops no layer."""
    passes = (_observe(model, cuts, inputs, finish, attempt) for attempt in range(TRIAL_ATTEMPTS))
    complete = next(filter(None, passes), None)
    evaluated = _observe(model, cuts, inputs, None, 0)
    if evaluated is None:
        raise UsageError("The model does not reach its cuts in the same order in each forward pass.")
    found = complete or evaluated
    found.first_stage = evaluated.first_stage | found.first_stage
    found.last_stage = evaluated.last_stage | found.last_stage
    for tensor in list(evaluated.readers):
        found.readers[tensor] |= evaluated.readers[tensor]
        found.trainers[tensor] |= evaluated.trainers[tensor]
    for tensor, readers in found.readers.items():
        found.owner[tensor] = min(found.trainers.get(tensor) or readers)
    ends = {model.get_submodule(cut): index + 1 for index, cut in enumerate(cuts)}

    def place_unused(module: nn.Module, stage: int) -> int:
        """What never ran belongs where the modules before it in its parent left off."""
        stage = found.first_stage.get(module, stage)
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            found.owner.setdefault(tensor, stage)
        for child in module.children():
            stage = place_unused(child, stage)
        return ends.get(module, found.last_stage.get(module, stage))

    place_unused(model, 0)
    return found


def _observe(
    model: nn.Module, cuts: Sequence[str], inputs: Any, finish: Finish | None, attempt: int
) -> Ownership | None:
    """None if a cut was skipped. Without `finish`, in eval mode."""
    observer = _Observer(model, cuts)
    with untouched(model, finish, training=finish is not None, attempt=attempt), whole_graph():
        arguments = fresh_copy(inputs)
        with torch.enable_grad(), ExitStack() as hooks, observer:
            for module in model.modules():
                # Through the base class, since a scripted module refuses hooks that would work.
                hooks.enter_context(nn.Module.register_forward_pre_hook(module, observer.enter, prepend=True))
                hooks.enter_context(nn.Module.register_forward_hook(module, observer.leave))
            try:
                output = call_with(model, arguments)
            except ValueError as error:  # as BatchNorm raises for a batch of one
                cut = cuts[observer.stage] if observer.stage < len(cuts) else None
                name = stage_name(observer.stage, cut)
                raise UsageError(f"In training mode, {name} refused the example. {error}") from error
            if finish is not None:
                finish(output)
    return observer.found if observer.stage == len(cuts) else None


def stage_name(index: int, cut: str | None) -> str:
    return f"stage {index} ({'last' if cut is None else f'up to {cut}'})"


class _Observer(TorchFunctionMode):
    def __init__(self, model: nn.Module, cuts: Sequence[str]) -> None:
        super().__init__()
        self.found, self.stage = Ownership(), 0
        self.cut_of = dict(zip(map(model.get_submodule, cuts), count()))
        self._held = {*model.parameters(), *model.buffers()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        results = tensors_in(result)
        if func not in METADATA and (results or name != "__get__"):
            self.note(values_read(name, args, kwargs), any(each.requires_grad for each in results))
        return result

    def note(self, tensors: Collection[Tensor], trains: bool) -> None:
        for tensor in self._held.intersection(tensors):
            self.found.readers[tensor].add(self.stage)
            if trains and torch.is_grad_enabled():
                self.found.trainers[tensor].add(self.stage)

    def enter(self, module: nn.Module, *_: Any) -> None:
        self.found.first_stage.setdefault(module, self.stage)
        if torch_internals.is_scripted(module):
            self.note([*module.parameters(), *module.buffers()], trains=True)

    def leave(self, module: nn.Module, *_: Any) -> None:
        self.found.last_stage[module] = self.stage
        self.stage += self.cut_of.get(module) == self.stage


def owned_module(module: nn.Module, owns: Callable[[Tensor], bool]) -> nn.Module:
    """`module` itself if `owns` all its tensors, or else a view of it with only those."""
    tensors = [*module.parameters(), *module.buffers()]
    if all(map(owns, tensors)):
        return module
    view = nn.Module()
    vars(view).update(
        _parameters=_Selection(module._parameters, owns),
        _buffers=_Selection(module._buffers, owns),
        _non_persistent_buffers_set=module._non_persistent_buffers_set,
    )
    for name, child in module.named_children():
        if any(map(owns, (*child.parameters(), *child.buffers()))):
            view._modules[name] = owned_module(child, owns)
    return view


class _Selection(MutableMapping[str, Any]):
    """Some entries of a module's table. It follows a buffer that the module replaces."""

    def __init__(self, table: dict[str, Any], owns: Callable[[Tensor], bool]) -> None:
        self._table = table
        self._names = [name for name, tensor in table.items() if tensor is not None and owns(tensor)]

    def __getitem__(self, name: str) -> Any:
        if name not in self._names:
            raise KeyError(name)
        return self._table[name]

    def __setitem__(self, name: str, tensor: Any) -> None:
        self._table[name] = tensor

    def __delitem__(self, name: str) -> None:
        self._names.remove(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

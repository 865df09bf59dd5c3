"""Stages of nested Sequentials, each of which is a plain function of the one before's output."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from sg import torch_internals
from sg.errors import LeakError, UsageError
from sg.partition.submodel import Boundary, Finish, Outcome, Submodel, input_leaf
from sg.trees import TensorSlots, call_with, map_tensors, tensors_in


class Chain(nn.Sequential):
    """A Sequential whose first module may take any arguments."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        modules = iter(self)
        value = next(modules)(*args, **kwargs)
        for module in modules:
            value = module(value)
        return value


class ChainSubmodel(Submodel):
    """A message is the output itself, and a label is a position among its tensors."""

    def __init__(self, index: int, module: nn.Module, boundaries: Sequence[Boundary]) -> None:
        super().__init__(index, module, boundaries)
        self.overwrites_input = self.outputs_weights = False

    def call(self, value: Any) -> Any:
        return self.module(value) if self.index else call_with(self.module, value)

    def run(self, value: Any, finish: Finish, input_gradient: bool) -> Outcome:
        inputs: list[Tensor] = []
        if input_gradient and self.before is not None:
            slots = TensorSlots(value, _positions(self.before))
            inputs = [input_leaf(tensor, self.before.cut) for tensor in slots.tensors]
            value = slots.fill(inputs)
            del inputs[len(inputs) if self.before.carries_all else len(self.before.sites) :]
        if self.overwrites_input or self.learning:
            value = map_tensors(Tensor.clone, value)
        versions = [(tensor, tensor._version) for tensor in tensors_in(value) if not self.overwrites_input]
        output = self.call(value)
        outputs: dict[Hashable, Tensor] = {"loss": finish(output)} if self.after is None else {}
        if any(tensor._version != version for tensor, version in versions):
            if not self.learning:
                raise UsageError("It overwrote its input, which it did not do for the example.")
            self.overwrites_input = True
        if self.learning:
            self._learn(tensors_in(output))
        if self.outputs_weights:  # the next update would change them under their reader
            output = map_tensors(Tensor.clone, output)
        if self.after is not None:
            outputs = self._crossing(tensors_in(output), self.after)
        self.require_no_leak(outputs, inputs)
        at_cut = TensorSlots.differentiable(output).tensors if self.after else []
        return Outcome(output, inputs, outputs, at_cut, list(outputs.values()))

    def _learn(self, tensors: Sequence[Tensor]) -> None:
        held = (*self.module.parameters(), *self.module.buffers())
        self.outputs_weights |= not _addresses(tensors).isdisjoint(_addresses(held))
        if self.after is not None:
            positions = {position for position, tensor in enumerate(tensors) if tensor.requires_grad}
            self.after.differentiable = sorted({*_positions(self.after), *positions})

    def _crossing(self, tensors: Sequence[Tensor], boundary: Boundary) -> dict[Hashable, Tensor]:
        positions = _positions(boundary)
        others = (tensor for position, tensor in enumerate(tensors) if position not in positions)
        if max(positions, default=-1) >= len(tensors) or any(tensor.requires_grad for tensor in others):
            raise LeakError(
                f"Other tensors carry a gradient over cut '{boundary.cut}' than did for the example. "
                "Return the same ones, in the same order, for every batch."
            )
        carried = positions if boundary.carries_all else positions[: len(boundary.sites)]
        return {position: tensors[position] for position in carried}


def _positions(boundary: Boundary) -> list[Any]:
    return [*boundary.sites, *(label for label in boundary.differentiable if label not in boundary.sites)]


def _addresses(tensors: Sequence[Tensor]) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in tensors if not tensor.is_sparse}


def chain_modules(model: nn.Module, cuts: Sequence[str]) -> list[nn.Module]:
    """A module for each stage if every cut lies in plain, nested Sequentials; else none."""
    groups: list[list[nn.Module]] = [[]]
    for step in _unrolled(model, "", cuts):
        if step is None:
            groups.append([])
        else:
            groups[-1].append(step)
    if len(groups) != len(cuts) + 1:
        return []
    return [Chain(*group) if len(group) > 1 else (group or [nn.Identity()])[0] for group in groups]


def containers(model: nn.Module, cuts: Sequence[str]) -> list[nn.Module]:
    """The modules that have a cut inside."""
    paths = {".".join(cut.split(".")[:depth]) for cut in cuts for depth in range(cut.count(".") + 1)}
    return [model.get_submodule(path) for path in sorted(paths)]


def only_calls_its_children(module: nn.Module) -> bool:
    hooks = (module._forward_hooks, module._forward_pre_hooks)
    hooks += (module._backward_hooks, module._backward_pre_hooks)  # type: ignore[assignment]
    return (
        type(module).forward in (nn.Sequential.forward, Chain.forward)
        and type(module).__call__ is nn.Module.__call__
        and "forward" not in vars(module)
        and not (any(hooks) or torch_internals.has_global_call_hooks() or torch_internals.is_opaque(module))
    )


def _unrolled(module: nn.Module, name: str, cuts: Sequence[str]) -> Iterator[nn.Module | None]:
    """The modules in the order that they run, with None at each cut."""
    prefix = f"{name}." if name else ""
    if any(cut.startswith(prefix) for cut in cuts) and only_calls_its_children(module):
        # Not named_children, which drops a module that is listed twice.
        for key, child in module._modules.items():
            assert child is not None
            yield from _unrolled(child, prefix + key, cuts)
    else:
        yield module
    if name in cuts:
        yield None

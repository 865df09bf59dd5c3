"""Trial runs of a model that leave it as they found it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointFunction

from sg.losses import main_output
from sg.python_state import kept_python_state
from sg.python_state.generators import generators_seeded
from sg.randomness import GENERATOR_LOCK, seeded
from sg.trees import TensorSlots, call_with, map_tensors, tensors_in

TRIAL_ATTEMPTS = 32
"""How many trial passes are made, at the most, to find one in which no cut's layer is dropped."""


def device_of(module: nn.Module) -> torch.device:
    return next((parameter.device for parameter in module.parameters()), torch.device("cpu"))


@contextmanager
def in_mode(model: nn.Module, *, training: bool) -> Iterator[None]:
    """Put `model` in a mode for a while. If it is training already, the parts held in eval mode stay so."""
    modes = [(module, module.training) for module in model.modules()]
    if not (training and model.training):
        model.train(training)
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode


@contextmanager
def untouched(model: nn.Module, *others: Any, training: bool, attempt: int = 0) -> Iterator[None]:
    """Run `model` in the given mode; then restore its state, that of `others`, and all generators."""
    key = ("trial", attempt) if attempt else ("trial",)
    with (
        in_mode(model, training=training),
        kept_python_state([model, *others]),
        seeded(*key, device=device_of(model)),
        generators_seeded(attempt),
    ):
        yield


@contextmanager
def kept_buffers(model: nn.Module) -> Iterator[None]:
    buffers = [
        (module, name, buffer, buffer.clone())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if not nn.parameter.is_lazy(buffer)
    ]
    try:
        yield
    finally:
        for module, name, buffer, saved in buffers:
            # Through .data, so that graphs in flight do not see a new version.
            buffer.data.copy_(saved)
            setattr(module, name, buffer)


@contextmanager
def whole_graph() -> Iterator[None]:
    """Run without compilation and reentrant checkpoints, which hide many operations in one node."""

    def call(function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
        return function(*args)

    with (
        GENERATOR_LOCK,
        torch.compiler.set_stance("force_eager"),
        patch.object(CheckpointFunction, "apply", call),
    ):
        yield


@contextmanager
def trainable(parameters: Iterable[nn.Parameter]) -> Iterator[None]:
    """Let gradients reach frozen parameters too, since they may be thawed later."""
    frozen = [each for each in parameters if each.is_floating_point() and not each.requires_grad]
    for parameter in frozen:
        parameter.requires_grad_(True)
    try:
        with torch.enable_grad():
            yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_(False)


@contextmanager
def watching(modules: Mapping[str, nn.Module], watch: Callable[[str, Any], Any]) -> Iterator[None]:
    """Call `watch(name, output)` after each module; a result other than None replaces the output."""

    def hook(name: str, module: nn.Module, inputs: Any, output: Any) -> Any:
        return watch(name, output)

    with ExitStack() as hooks:
        for name, module in modules.items():
            hooks.enter_context(module.register_forward_hook(partial(hook, name)))
        yield


class _Mark(torch.autograd.Function):
    """One node in the graph for all the tensors at a cut."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.activation_inputs = slice(None)
        return tuple(tensor.clone() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        return gradients


@dataclass
class Trial:
    """One forward pass with a node of its own after each named module, in the order that they finished."""

    output: Tensor = field(init=False)
    outputs: list[Tensor] = field(init=False)
    """Every tensor that the model returned, `output` among them."""
    returned: Any = field(init=False)
    values: dict[str, Any] = field(default_factory=dict)
    calls: dict[str, int] = field(default_factory=dict)
    nodes: dict[str, Any] = field(default_factory=dict)


def run_trial(model: nn.Module, example: Any, names: Iterable[str]) -> Trial:
    trial = Trial()

    def watch(name: str, output: Any) -> Any:
        trial.calls[name] = trial.calls.get(name, 0) + 1
        trial.values[name] = output
        if not any(tensor.requires_grad for tensor in tensors_in(output)):
            return None
        slots = TensorSlots.differentiable(output)
        marked = _Mark.apply(*slots.tensors)
        trial.nodes[name] = marked[0].grad_fn
        return slots.fill(marked)

    modules = {name: model.get_submodule(name) for name in names}
    with (
        untouched(model, training=False),
        trainable(model.parameters()),
        whole_graph(),
        watching(modules, watch),
    ):
        output = call_with(model, fresh_copy(example))
    trial.output, trial.outputs = main_output(output), tensors_in(output)
    trial.returned = output
    return trial


def tapped(value: Any, positions: Iterable[int]) -> tuple[list[Tensor], Any]:
    """Tensors at which to read the true gradient, safe from in-place operations, and the value to use."""
    slots = TensorSlots(value, positions)
    taps = [each.clone() if each.requires_grad else each.detach().requires_grad_() for each in slots.tensors]
    return taps, slots.fill(tap.clone() for tap in taps)


def fresh_copy(example: Any) -> Any:
    """A copy that a model may overwrite."""
    return map_tensors(lambda tensor: tensor.detach().clone(), example)

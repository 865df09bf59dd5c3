"""A set of parameters with an optimiser of its own."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sg import torch_internals
from sg.errors import UsageError
from sg.stages.adam import Update, direct_update
from sg.stages.recorder import RECORDER

OptimizerFactory = Callable[[list[nn.Parameter]], Optimizer]


class Learner:
    """Gradients are passed in and never left on the parameters, so an update depends on nothing else."""

    def __init__(self, module: nn.Module, factory: OptimizerFactory, rate_factor: float = 1.0) -> None:
        self.parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
        self.optimizer = (
            _fastest(factory, module, self.parameters)(self.parameters) if self.parameters else None
        )
        self._groups = self.optimizer.param_groups if self.optimizer else []
        if {each for group in self._groups for each in group["params"]} - set(self.parameters):
            raise UsageError(
                "`optimizer` is called for each stage and predictor, and must hold only the parameters that "
                "it is given, as in `lambda parameters: torch.optim.Adam(parameters)`."
            )
        self._base_rates = [float(group["lr"]) * rate_factor for group in self._groups]
        self._factor: float | None = None
        self._direct: Update | None = None
        self.capturable = self.optimizer is None or _make_capturable(self.optimizer)
        """Whether a CUDA graph can hold the update and still follow the rate."""

    def follow_parameters(self) -> None:
        """Move the rates and moments to where the parameters now are."""
        for group in self._groups:
            if isinstance(group["lr"], Tensor):
                group["lr"] = group["lr"].to(group["params"][0].device)
        self.load_state_dict(self.state_dict())

    def set_rate(self, factor: float) -> None:
        if factor == self._factor:
            return
        self._factor = factor
        for group, base in zip(self._groups, self._base_rates, strict=True):
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(base * factor)
            else:
                group["lr"] = base * factor

    def apply(self, gradients: Sequence[Tensor | None]) -> None:
        recorder = RECORDER.get()
        if recorder is None:
            self._apply(gradients)
        else:
            with recorder.updating(self, gradients):
                self._apply(gradients)

    def _apply(self, gradients: Sequence[Tensor | None]) -> None:
        if self.optimizer is None:
            return
        gradients = [_laid_out_like(*pair) for pair in zip(self.parameters, gradients, strict=True)]
        if self._direct is not None and not torch_internals.has_step_hooks(self.optimizer):
            self._direct(gradients)
            return
        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            parameter.grad = gradient
        self.optimizer.step()
        for parameter in self.parameters:
            parameter.grad = None
        self._direct = direct_update(self.optimizer, self.parameters)

    def state_dict(self) -> dict[str, Any]:
        if self.optimizer is None:
            return {}
        state = self.optimizer.state_dict()
        # PyTorch's groups hold only settings, which may differ by device. Other libraries keep state there.
        return {"state": state["state"]} if _is_pytorchs(self.optimizer) else state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.optimizer is not None:
            self.optimizer.load_state_dict({**self.optimizer.state_dict(), **state})
            self._factor = None
            self._groups, self._direct = self.optimizer.param_groups, None


def _laid_out_like(parameter: Tensor, gradient: Tensor | None) -> Tensor | None:
    """Fused optimisers read memory in order, and would silently mismatch another layout."""
    if gradient is None or gradient.is_sparse or gradient.stride() == parameter.stride():
        return gradient
    return torch.empty_like(parameter).copy_(gradient)


def _is_pytorchs(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.optim.")


def _make_capturable(optimizer: Optimizer) -> bool:
    """Keep the rate and the step count on the GPU: for every executor, since it affects rounding."""
    groups = optimizer.param_groups
    # Another library's optimiser may not take a tensor as its rate.
    known = _is_pytorchs(optimizer)
    fused_sgd = isinstance(optimizer, torch.optim.SGD) and all(group["fused"] for group in groups)
    on_gpu = all(group["params"] and _on_gpu(group["params"][0]) for group in groups)
    if not (known and on_gpu and (fused_sgd or "capturable" in optimizer.defaults)):
        return False
    for group in groups:
        group["lr"] = torch.tensor(float(group["lr"]), dtype=torch.float32, device=group["params"][0].device)
        if not fused_sgd:
            group["capturable"] = True
    # It would warn about each step that runs outside a graph.
    optimizer._warned_capturable_if_run_uncaptured = True
    return True


def _on_gpu(parameter: Tensor) -> bool:
    return parameter.is_cuda


def _fastest(
    factory: OptimizerFactory, module: nn.Module, parameters: Sequence[nn.Parameter]
) -> OptimizerFactory:
    """The fused form of a PyTorch optimiser class, unless the user has chosen a form."""
    kind = factory.func if isinstance(factory, partial) else factory
    chosen = factory.keywords if isinstance(factory, partial) else {}
    fusable = inspect.isclass(kind) and "fused" in inspect.signature(kind).parameters
    if not fusable or {"fused", "foreach", "differentiable"} & set(chosen):
        return factory
    if kind is torch.optim.Adagrad and _on_gpu(parameters[0]):
        return factory  # not every supported PyTorch has its fused kernel for CUDA
    if any(isinstance(each, nn.Embedding | nn.EmbeddingBag) and each.sparse for each in module.modules()):
        return factory
    if not all(parameter.is_floating_point() and parameter.is_contiguous() for parameter in parameters):
        return factory
    return partial(factory, fused=True)  # type: ignore[call-arg]

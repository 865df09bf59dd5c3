"""A set of parameters with an optimiser of its own."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import starmap
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sg.errors import UsageError
from sg.optim.groups import grouped
from sg.optim.roles import Parameters
from sg.python_state.reach import Unwatched
from sg.stages.accumulation import Accumulator
from sg.stages.adam import DirectUpdate, direct_update
from sg.stages.clipping import clipped, total_norm
from sg.stages.rates import Rates
from sg.stages.recipe import Recipe
from sg.stages.recorder import Gradients, in_python

OptimizerFactory = Callable[[Parameters], Optimizer]

_UNSETTLED = dict.fromkeys(["params", "lr", "fused"])
_gradient_hooks = attrgetter("_backward_hooks")
_accumulate_hooks = attrgetter("_post_accumulate_grad_hooks")


class Learner(Unwatched):
    """Gradients are passed in and never left on the parameters, so an update depends on nothing else."""

    def __init__(
        self,
        module: nn.Module,
        factory: OptimizerFactory,
        rate_factor: float = 1.0,
        recipe: Recipe | None = None,
    ) -> None:
        recipe = recipe or Recipe()
        self.parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
        given = Parameters(grouped(self.parameters, recipe.groups), recipe.hidden)
        self.optimizer = _fastest(factory, module, self.parameters)(given) if given else None
        self._is_pytorchs = self.optimizer is not None and _is_pytorchs(self.optimizer)
        self._clip = recipe.clip
        self.accumulator = Accumulator(self.parameters, recipe.accumulate) if recipe.accumulate > 1 else None
        self.around_update: Callable[[], AbstractContextManager[None]] = nullcontext
        """For a method that acts on each step of the optimiser, which may come after `apply` has returned."""
        self.average: Callable[[Gradients], Gradients] | None = None
        """Over the replicas, if there are several."""
        if {each for group in self._groups for each in group["params"]} - set(self.parameters):
            raise UsageError(
                "`optimizer` is called for each stage and predictor, and must hold only the parameters that "
                "it is given, as in `lambda parameters: torch.optim.Adam(parameters)`."
            )
        self._direct: DirectUpdate | None = None
        self.capturable = self.optimizer is None or _make_capturable(self.optimizer) or recipe.accumulate > 1
        """Whether a CUDA graph can hold `apply` and still follow the rate."""
        self._rates = Rates(self._groups, rate_factor)

    @property
    def _groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups if self.optimizer else []

    @property
    def _is_on_gpu(self) -> bool:
        return _on_gpu(self.parameters[0])

    @property
    def has_rate(self) -> bool:
        return all(group.get("lr") is not None for group in self._groups)

    @property
    def has_parameter_hooks(self) -> bool:
        return any(map(_gradient_hooks, self.parameters)) or any(map(_accumulate_hooks, self.parameters))

    def follow_parameters(self) -> None:
        """Move the rates and moments to where the parameters now are."""
        self._rates.follow(self._groups)
        for group in self._groups:
            if isinstance(group.get("lr"), Tensor):
                group["lr"] = group["lr"].to(group["params"][0].device)
        self._rates.rebind(self._groups)
        self.load_state_dict(self.state_dict())

    def settings(self) -> list[Any]:
        """What a CUDA graph of the update bakes in. Other libraries' optimisers keep changing state there."""
        if self.optimizer is None or not self._is_pytorchs:
            return []
        hooks = self.capturable and self.has_parameter_hooks
        return [
            id(self.optimizer.state),
            hooks,
            [group | _UNSETTLED for group in self.optimizer.param_groups],
        ]

    def rate_edits(self) -> int:
        """How often the user has set a rate in the optimiser."""
        return self._rates.edits(self._groups) if self._is_pytorchs else 0

    def set_rate(self, factor: float) -> None:
        # A rate that the user has set already holds, unless a CUDA graph needs it in the old tensor.
        if factor != self._rates.factor or self.capturable:
            self._rates.set_factor(self._groups, factor)

    def apply(self, gradients: Gradients) -> None:
        """Update from these or, with accumulation, add them to the next update."""
        in_python(self._apply, gradients)

    def measure(self, gradients: Gradients, others: Tensor | None) -> tuple[Gradients, Tensor | None]:
        """The first half of `apply`, for parts that are clipped together. `others` is their norm so far.

        Returns what `apply_measured` needs of the gradients, and the norm with this part's.
        """
        *update, norm = in_python(self._measure, [*gradients, others])
        return update, norm

    def apply_measured(self, update: Gradients, norm: Tensor | None) -> None:
        in_python(self._apply_measured, [*update, norm])

    def conclude(self) -> None:
        """Call this after each operation. An accumulated update runs here, outside any graph."""
        if self.accumulator is not None and self.accumulator.is_full():
            self._update(self.accumulator.sums(), self.accumulator.norm)
            self.accumulator.clear()

    def _apply(self, gradients: Gradients) -> Gradients:
        if self.accumulator is not None:
            return self._apply_measured([*self._received(gradients), None])
        self._update(self._received(gradients), None)
        return ()

    def _measure(self, gradients_and_norm: Gradients) -> Gradients:
        if not self.parameters:
            return gradients_and_norm
        update = self._received(gradients_and_norm[:-1])
        own = update if self.accumulator is None else self.accumulator.sums(everything=True)
        norm = total_norm([*own, gradients_and_norm[-1]], self._is_on_gpu)
        return [*update, torch.scalar_tensor(norm, dtype=torch.float64) if isinstance(norm, float) else norm]

    def _apply_measured(self, update_and_norm: Gradients) -> Gradients:
        *update, norm = update_and_norm
        if self.accumulator is None:
            self._update(update, norm)
        else:
            self.accumulator.end_batch(norm)
        return ()

    def _received(self, gradients: Gradients) -> Gradients:
        """What a plain loop's backward pass would leave in `.grad`, or nothing if it is accumulated."""
        if self.average is not None:
            gradients = self.average(gradients)
        gradients = list(starmap(_laid_out_like, zip(self.parameters, gradients, strict=True)))
        hooked = any(map(_accumulate_hooks, self.parameters))
        if self.accumulator is None:
            return _after_accumulate_hooks(self.parameters, gradients, gradients) if hooked else gradients
        self.accumulator.add(gradients)
        if hooked:
            sums = self.accumulator.sums()
            self.accumulator.overwrite(_after_accumulate_hooks(self.parameters, sums, gradients))
        return ()

    def _update(self, gradients: Gradients, norm: Tensor | None) -> None:
        if self._clip is not None and self.parameters:
            on_gpu = self._is_on_gpu
            found = total_norm(gradients, on_gpu) if norm is None else norm if on_gpu else norm.item()
            gradients = clipped(gradients, self._clip, found)
        with self.around_update():
            self._step(gradients)

    def _step(self, gradients: Gradients) -> None:
        if self.optimizer is None:
            return
        if self._direct is not None and self._direct.is_current():
            self._direct(gradients)
            return
        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            parameter.grad = gradient
        with _unfused_for_new_momentum(self.optimizer):
            self.optimizer.step()
        for parameter in self.parameters:
            parameter.grad = None
        self._direct = direct_update(self.optimizer, self.parameters)

    def state_dict(self) -> dict[str, Any]:
        own = {} if self.accumulator is None else {"accumulated": self.accumulator.state_dict()}
        if self.optimizer is None:
            return own
        state = self.optimizer.state_dict()
        # PyTorch's groups hold only settings, which may differ by device. Other libraries keep state there.
        return own | ({"state": state["state"]} if _is_pytorchs(self.optimizer) else state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if self.accumulator is not None:
            self.accumulator.load_state_dict(state.pop("accumulated"))
        if self.optimizer is not None:
            self._rates.follow(self._groups)
            self.optimizer.load_state_dict({**self.optimizer.state_dict(), **state})
            self._rates.rebind(self._groups)
            self._direct = None


def _after_accumulate_hooks(parameters: Sequence[nn.Parameter], sums: Gradients, new: Gradients) -> Gradients:
    """Autograd calls these only when it fills `.grad` itself, from the last layer to the first."""
    for parameter, gradient in zip(parameters, sums, strict=True):
        parameter.grad = gradient
    for parameter, arrived in zip(reversed(parameters), reversed(new), strict=True):
        if arrived is not None and parameter.grad is not None and (hooks := _accumulate_hooks(parameter)):
            with torch.no_grad():
                # Autograd may have given one tensor to several parameters, and a hook works in place.
                parameter.grad = parameter.grad.clone()
                for hook in list(hooks.values()):
                    hook(parameter)
    left = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    return left


@contextmanager
def _unfused_for_new_momentum(optimizer: Optimizer) -> Iterator[None]:
    """Fused SGD fails on a step that is the first for only some of a group's parameters."""
    groups = []
    for group in optimizer.param_groups if isinstance(optimizer, torch.optim.SGD) else ():
        if group["fused"] and group["momentum"]:
            states = (optimizer.state.get(each, {}) for each in group["params"] if each.grad is not None)
            if len({state.get("momentum_buffer") is None for state in states}) > 1:
                groups.append(group)
                group["fused"] = False
    try:
        yield
    finally:
        for group in groups:
            group["fused"] = True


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

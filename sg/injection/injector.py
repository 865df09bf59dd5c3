"""The identity module whose backward pre-hooks replace the gradient."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from sg.errors import UsageError
from sg.trees import TensorSlots

Gradients = tuple[Tensor | None, ...]
Hook = Callable[[Any, Gradients], Gradients | None]


class Source(Protocol):
    """Supplies one call's gradients ahead of the hooks, and the gradients of parameters of its own."""

    positions: Sequence[int]
    parameters: Sequence[Tensor]

    def __call__(self, arriving: Gradients, learn: bool) -> tuple[Gradients, Gradients]: ...


class GradientInjector(nn.Module):
    """The identity going forward. Going backward, its pre-hooks may replace the gradient.

    The value may be a tensor or any nest of tuples, lists and dicts. A hook's `grad_output` has one entry
    for each tensor in it that requires a gradient, in order; the entry is None if nothing used that tensor.
    If no tensor requires a gradient, as after a frozen stage, every floating-point tensor takes part.
    In eval mode and under `no_grad` the value passes untouched and no hook fires.
    """

    def __init__(self, name: str = "unnamed") -> None:
        super().__init__()
        self.name = name
        self._gradient_hooks: OrderedDict[int, Hook] = OrderedDict()

    def register_full_backward_pre_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:  # type: ignore[override]
        """Call `hook(module, grad_output)` in the backward pass of every later forward call.

        It returns a tuple like `grad_output`, or None to leave the gradient as it is.
        """
        handle = RemovableHandle(self._gradient_hooks)
        self._gradient_hooks[handle.id] = hook
        if prepend:
            self._gradient_hooks.move_to_end(handle.id, last=False)
        return handle

    # Compiled hooks read stale Python state, so a compiled model breaks its graph here.
    @torch.compiler.disable
    def forward(self, value: Any, source: Source | None = None) -> Any:
        if not (self.training and torch.is_grad_enabled()):
            return value
        slots = TensorSlots(value, source.positions) if source else TensorSlots.differentiable(value)
        if not slots.tensors:
            return value
        parameters = source.parameters if source else ()
        # Without an input that requires a gradient, autograd would never call the hooks.
        anchor = torch.empty(0, requires_grad=True)
        call = _Call(self, source, slots.tensors)
        return slots.fill(_Inject.apply(call, anchor, *slots.tensors, *parameters))

    def extra_repr(self) -> str:
        return repr(self.name)


class _Call:
    """What one forward call needs in its backward pass. It holds no graph, so it cannot leak one."""

    def __init__(self, injector: GradientInjector, source: Source | None, tensors: Sequence[Tensor]) -> None:
        self.injector = injector
        self.source = source
        self.hook_ids = tuple(injector._gradient_hooks)
        self.layouts = [(tensor.shape, tensor.device) for tensor in tensors]

    def replaces(self) -> bool:
        return bool(self.source) or any(key in self.injector._gradient_hooks for key in self.hook_ids)

    def fire(self, gradients: Gradients, learn: bool) -> Gradients:
        learned: Gradients = ()
        if self.source:
            gradients, learned = self.source(gradients, learn)
        for hook_id in self.hook_ids:
            hook = self.injector._gradient_hooks.get(hook_id)
            replacement = hook(self.injector, gradients) if hook else None
            if replacement is not None:
                self._check(replacement)
                gradients = replacement
        return (*gradients, *learned)

    def _check(self, replacement: object) -> None:
        start = f"A backward pre-hook at cut '{self.injector.name}' returned"
        if not isinstance(replacement, tuple):
            raise UsageError(f"{start} a {type(replacement).__name__}; it must return a tuple, or None.")
        if len(replacement) != len(self.layouts):
            raise UsageError(f"{start} {len(replacement)} gradients for {len(self.layouts)} tensors.")
        for gradient, (shape, device) in zip(replacement, self.layouts, strict=True):
            if gradient is None:
                continue
            if not (isinstance(gradient, Tensor) and (gradient.is_floating_point() or gradient.is_complex())):
                found = getattr(gradient, "dtype", type(gradient).__name__)
                raise UsageError(f"{start} {found} in place of a floating-point tensor.")
            # Autograd would silently sum a larger shape that broadcasts.
            if gradient.shape != shape or gradient.device != device:
                raise UsageError(
                    f"{start} a gradient of shape {tuple(gradient.shape)} on {gradient.device} "
                    f"for a tensor of shape {tuple(shape)} on {device}."
                )


class _Inject(torch.autograd.Function):
    """One node for the whole value. It clones, because an in-place operation can skip the node of a view."""

    @staticmethod
    def forward(ctx: Any, call: _Call, anchor: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.call, ctx.activation_inputs = call, slice(1, 1 + len(call.layouts))
        ctx.set_materialize_grads(False)
        return tuple(tensor.clone() for tensor in inputs[: len(call.layouts)])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Gradients:
        if torch.is_grad_enabled() and ctx.call.replaces():
            raise UsageError(
                f"create_graph=True through cut '{ctx.call.injector.name}' would inject the gradient again "
                "in the second backward pass. Take higher derivatives in eval mode."
            )
        learn = any(ctx.needs_input_grad[2 + len(gradients) :])
        return (None, None, *ctx.call.fire(gradients, learn))

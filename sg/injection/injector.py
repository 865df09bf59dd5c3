"""The identity module whose backward pre-hooks replace the gradient."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from sg import torch_internals
from sg.errors import UsageError
from sg.injection.transforms import depth, is_batched, unwrapped
from sg.trees import TensorSlots, tensors_in

Gradients = tuple[Tensor | None, ...]
Hook = Callable[[Any, Gradients], Gradients | None]


class Source:
    """The backward pre-hook that feeds one forward call, ahead of all that the user has registered."""

    positions: Sequence[int]
    """Which of the value's tensors pass through the injector."""
    parameters: Sequence[Tensor] = ()
    parameter_gradients: Gradients | None = None
    """Where the hook leaves the gradients of its own `parameters`."""

    def __call__(self, injector: nn.Module, grad_output: Gradients) -> Gradients | None:
        raise NotImplementedError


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

    @property
    def has_hooks(self) -> bool:
        return bool(self._gradient_hooks)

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
        call = _Call(self, source, slots.tensors, range(len(slots.tensors)))
        function = _InjectInTransform if any(map(depth, (anchor, *slots.tensors))) else _Inject
        return slots.fill(function.apply(call, anchor, *slots.tensors, *parameters))

    def run_hooks(
        self, tensors: Sequence[Tensor], gradients: Gradients, source: Hook | None, at_cut: Sequence[int]
    ) -> Gradients:
        """The backward pass alone, for a caller that starts autograd at `tensors` and so needs no node there.

        `gradients` are for the first of `tensors`, and the rest have none. `source` is the first hook, and
        is given `gradients`. The registered hooks see the positions `at_cut`.
        """
        with torch.no_grad():
            return _Call(self, source, tensors, at_cut).fire(gradients)

    def extra_repr(self) -> str:
        return repr(self.name)


class _Call:
    """What one forward call needs in its backward pass. It holds no graph, so it cannot leak one."""

    def __init__(
        self,
        injector: GradientInjector,
        source: Hook | None,
        tensors: Sequence[Tensor],
        at_cut: Sequence[int],
    ) -> None:
        self.injector, self.source, self.at_cut = injector, source, at_cut
        self.hook_ids = tuple(injector._gradient_hooks)
        self.layouts = [(tensor.shape, tensor.device) for tensor in tensors]

    def hooks(self, given: int) -> Iterator[tuple[Hook, Sequence[int]]]:
        """Each with the positions that it sees. One removed since the forward call is left out."""
        if self.source is not None:
            yield self.source, range(given)
        for hook_id in self.hook_ids:
            if hook_id in self.injector._gradient_hooks:
                yield self.injector._gradient_hooks[hook_id], self.at_cut

    def fire(self, arriving: Gradients) -> Gradients:
        gradients = [*arriving, *[None] * (len(self.layouts) - len(arriving))]
        for hook, positions in self.hooks(len(arriving)):
            replacement = hook(self.injector, tuple(gradients[position] for position in positions))
            if replacement is not None:
                self._check(replacement, [self.layouts[position] for position in positions])
                for position, gradient in zip(positions, replacement, strict=True):
                    gradients[position] = gradient
        return tuple(gradients)

    def _check(self, replacement: object, layouts: Sequence[tuple[torch.Size, torch.device]]) -> None:
        start = f"A backward pre-hook at cut '{self.injector.name}' returned"
        if not isinstance(replacement, tuple):
            raise UsageError(f"{start} a {type(replacement).__name__}; it must return a tuple, or None.")
        if len(replacement) != len(layouts):
            raise UsageError(f"{start} {len(replacement)} gradients for {len(layouts)} tensors.")
        for gradient, (shape, device) in zip(replacement, layouts, strict=True):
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
        if torch.is_grad_enabled() and any(ctx.call.hooks(len(gradients))):
            raise UsageError(
                f"create_graph=True through cut '{ctx.call.injector.name}' would inject the gradient again "
                "in the second backward pass. Take higher derivatives in eval mode."
            )
        return _input_gradients(ctx.call, gradients)


def _input_gradients(call: _Call, arriving: Gradients) -> Gradients:
    gradients, source = call.fire(arriving), call.source
    if not isinstance(source, Source):
        return (None, None, *gradients)
    own, source.parameter_gradients = source.parameter_gradients, None
    return (None, None, *gradients, *(own or [None] * len(source.parameters)))


class _InjectInTransform(torch.autograd.Function):
    """The same node in the form that `torch.func` needs, which takes several times as long to apply."""

    @staticmethod
    def forward(call: _Call, anchor: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(tensor.clone() for tensor in inputs[: len(call.layouts)])

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.call, ctx.activation_inputs = inputs[0], slice(1, 1 + len(output))
        ctx.depth = depth(output[0])
        ctx.set_materialize_grads(False)
        if ctx.depth > 1:
            _refuse_transform(ctx.call)
        torch_internals.LEAVING_TRANSFORMS.require()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Gradients:
        if not any(ctx.call.hooks(len(gradients))):
            return (None, None, *gradients)
        with torch_internals.outside_transforms() as transforms, torch.no_grad():
            # At depth 0, plain autograd is differentiating the transform's result.
            if not ctx.depth or len(transforms) > 1 or any(map(is_batched, tensors_in(gradients))):
                _refuse_transform(ctx.call)
            return _input_gradients(ctx.call, unwrapped(gradients))

    @staticmethod
    def vmap(info: Any, in_dims: Any, call: _Call, *inputs: Tensor) -> NoReturn:
        _refuse_transform(call)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> NoReturn:
        _refuse_transform(ctx.call)


def _refuse_transform(call: _Call) -> NoReturn:
    raise UsageError(
        f"Of torch.func's transforms, cut '{call.injector.name}' can inject only under one grad or vjp. "
        "For vmap, forward mode and higher derivatives, use eval mode, which gives true gradients."
    )

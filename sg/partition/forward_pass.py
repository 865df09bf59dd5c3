"""The model's own `forward` for one batch, as a coroutine that pauses at each cut."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from contextvars import ContextVar, copy_context
from typing import Any

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import handle_torch_function, has_torch_function

from sg import torch_internals
from sg.partition.carrying import Carrier
from sg.partition.interception import FunctionInterception, Interceptor
from sg.partition.submodel import Finish
from sg.partition.thread_modes import ThreadModes
from sg.trees import call_with, map_tensors, tensors_in

_CURRENT: ContextVar["ForwardPass | None"] = ContextVar("sg_forward_pass", default=None)


class ForwardPass:
    """What the coroutine and the stages that drive it share. It holds no reference to the coroutine."""

    def __init__(self, cuts: Sequence[str], loose_weights: Mapping[int, int], carrier: Carrier) -> None:
        """`loose_weights` has, by id, the stage of each weight that no module's call announces."""
        self.carrier, self.stage = carrier, 0
        self.thread = threading.get_ident()
        self.at_cut: list[Tensor] = []
        """While it is paused: the tensors that the cut's module returned."""
        self.skipped_cut = False
        """Whether that module was skipped. `at_cut` then holds the arguments of the one that comes next."""
        self.finish: Finish | None = None
        self.replay_ends: tuple[int, Callable[[], None]] | None = None
        """The stage at which a replayed pass begins to compute, and what to call then."""
        self.is_resumable = True
        """False for a rerun whose changes to the model's attributes are taken back when it pauses."""
        self.earlier: list[tuple[list[Tensor], list[Tensor], set[Tensor]]] = []
        """For each stage that has run: its inputs, its roots, and the weights that were added to those."""
        self._cuts, self._loose_weights = cuts, loose_weights

    def coroutine(self, model: nn.Module, inputs: Any) -> greenlet:
        """It returns the output and the loss. One that is dropped unfinished unwinds by itself."""

        def run() -> tuple[Any, Tensor]:
            _CURRENT.set(self)
            self._modes = ThreadModes()
            self.carrier.before_call = self._reach_weights if self._loose_weights else None
            try:
                self.carrier.note_inputs(tensors_in(inputs))
                output = call_with(model, inputs)
                self.reach(len(self._cuts), output)
                with self.carrier.unobserved():
                    output = self._whole_output(output)
                assert self.finish is not None
                loss = self.finish(output)
                with self.carrier.unobserved():
                    return output, self.carrier.stand_in(loss)
            finally:
                self.carrier.before_call = None
                with self.carrier.unobserved():
                    self._modes.restore()

        coroutine = greenlet(run)
        coroutine.gr_context = copy_context()
        return coroutine

    def advance(self, coroutine: greenlet, finish: Finish) -> Any:
        """Run up to the next cut, or to the end. With gradients, so that every method sees the same pass."""
        self.finish, self.at_cut = finish, []
        coroutine.parent = getcurrent()
        try:
            with torch.enable_grad(), self.carrier:
                return coroutine.switch()
        finally:
            # A pass that is paused inside the model's autocast keeps the casts of old weights from expiring.
            torch.clear_autocast_cache()

    def reach(self, stage: int, arguments: Any) -> None:
        """Pass the cuts before `stage` whose modules the model has skipped."""
        while self.stage < stage:
            self.pause(arguments, skipped=True)

    def _reach_weights(self, arguments: Any) -> None:
        for argument in arguments:
            if (stage := self._loose_weights.get(id(argument), 0)) > self.stage:
                with self.carrier:  # PyTorch has taken it off for the call
                    self.reach(stage, arguments)

    def pause(self, value: Any, skipped: bool = False) -> None:
        cut = self._cuts[self.stage]
        with self.carrier.unobserved():
            self._modes.require_pausable(cut, self.carrier)
            self.carrier.note("skipped" if skipped else "cut", tensors_in(value))
            self.stage += 1
            if self.replay_ends is not None:
                if self.stage == self.replay_ends[0]:
                    (_, begin), self.replay_ends = self.replay_ends, None
                    begin()
                return
            self.at_cut, self.skipped_cut = tensors_in(value), skipped
            with self._modes.set_aside(cut):
                getcurrent().parent.switch()

    def with_stand_ins(self, value: Any) -> Any:
        """Lists and dicts stay as they are, since the model may share and change them."""
        if isinstance(value, Tensor):
            return self.carrier.stand_in(value) if self.carrier.has_value(value) else value
        if not isinstance(value, tuple) or not tensors_in(value):
            return value
        items = [self.with_stand_ins(item) for item in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)

    def _whole_output(self, output: Any) -> Any:
        """The output itself, unless its main tensors are an earlier stage's."""
        early = any(self.carrier.is_replaced(tensor) for tensor in tensors_in(output))
        return map_tensors(self.with_stand_ins, output) if early else output


class StageCall(Interceptor):
    """Stands for a module that runs in `stage`, where that is known. Outside a pass it only calls it."""

    def __init__(self, stage: int | None) -> None:
        self.stage = stage
        self.is_opaque = False
        self.uncompiled: Callable[..., Any] | None = None
        """For a compiled module with a cut inside, which compiled code would not stop at."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        current = _CURRENT.get()
        if current is None or current.carrier.inside_call:
            return self.inner(*args, **kwargs)
        if self.stage is not None:
            current.reach(self.stage, (args, kwargs))
        # Here too, for a module that takes an argument past PyTorch's calls.
        with current.carrier.unobserved():
            args = current.with_stand_ins(args)
            kwargs = {name: current.with_stand_ins(value) for name, value in kwargs.items()}
        if self.is_opaque:
            return _as_one_call(self.inner, *args, **kwargs)
        return (self.uncompiled or self.inner)(*args, **kwargs)


class CutCall(StageCall):
    """Stands for the module after which the model is cut."""

    def __init__(self, stage: int | None, cut: int) -> None:
        super().__init__(stage)
        self.cut = cut

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        output = super().__call__(*args, **kwargs)
        current = _CURRENT.get()
        if current is None or current.carrier.inside_call or current.stage > self.cut:
            return output
        current.reach(self.cut, output)
        current.pause(output)
        with current.carrier.unobserved():
            return current.with_stand_ins(output)


def _apply_function(apply: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    current = _CURRENT.get()
    if current is None or current.carrier.inside_call:
        return apply(*args, **kwargs)
    carrier = current.carrier
    with carrier.unobserved():
        *arguments, kwargs = carrier.with_stand_ins([*args, kwargs])
    hooks = torch_internals.top_saved_tensors_hooks(False)
    # What the hooks do with a saved tensor differs from stage to stage, so it must stay out of the log.
    with saved_tensors_hooks(carrier.unobserved()(hooks[0]), hooks[1]) if hooks else nullcontext():
        result = apply(*arguments, **kwargs)
    if differentiable := [each for each in tensors_in(result) if each.requires_grad]:
        carrier.note("apply", differentiable)
    return result


FUNCTIONS_OBSERVED = FunctionInterception(_apply_function)


def _as_one_call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Goes through the function modes as PyTorch's own functions do, so that none is on inside."""
    if has_torch_function((None,)):
        return handle_torch_function(_as_one_call, (), function, *args, **kwargs)
    return function(*args, **kwargs)

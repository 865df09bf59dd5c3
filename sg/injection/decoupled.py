"""Decoupled training in the user's own loop."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from sg.errors import LeakError, UsageError
from sg.injection.crossings import ancestors, crossings
from sg.injection.cut import Cut, Pass, Terms
from sg.injection.cutting import DECOUPLED_MARK, describe, find_cuts
from sg.injection.guard import guarded
from sg.injection.injector import GradientInjector
from sg.injection.loss_scale import LossScale
from sg.injection.placement import After
from sg.injection.probe import tapped, untouched
from sg.injection.sites import describe_sites
from sg.losses import Loss, default_loss, main_output
from sg.predictors.choice import PredictorSpec, factory_for
from sg.predictors.cut_predictor import CutPredictor, agreement, checked_mix
from sg.trees import TensorSlots, call_with, detached, map_tensors, tensors_in


class _Context(NamedTuple):
    labels: Any = None
    loss_scale: float | None = None
    current: Pass | None = None
    recorded: list[Pass] | None = None


# By network, and outside it, so that threads do not share labels and a copy of the network holds none.
_CONTEXTS: ContextVar[Mapping[int, _Context]] = ContextVar("sg_contexts")


class Decoupled(nn.Module):
    """A model with synthetic gradients at its cuts, made by `decouple`. Its parameters include the predictors'."""

    def __init__(
        self, model: nn.Module, cuts: Sequence[Cut], backprop_mix: float, frozen: Sequence[nn.Parameter]
    ) -> None:
        super().__init__()
        self.model = model
        self.predictors = _Cuts(cuts)
        self.backprop_mix = checked_mix(backprop_mix)
        self._frozen = list(frozen)
        self._model_mode = model.training
        setattr(model, DECOUPLED_MARK, True)
        self._handles = [
            model.get_submodule(cut.name).register_forward_hook(partial(self._at_cut, cut)) for cut in cuts
        ]
        self._handles.append(model.register_forward_pre_hook(self._begin, with_kwargs=True))
        self._handles.append(model.register_forward_hook(self._end, always_call=True))

    @property
    def injectors(self) -> dict[str, GradientInjector]:
        """By cut. A hook on one sees the synthetic gradient, and may replace it."""
        return {cut.name: cut.injector for cut in self.predictors.cuts}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    def train(self, mode: bool = True) -> Self:
        self._model_mode = mode
        return super().train(mode)

    @contextmanager
    def conditioned_on(self, labels: Any, loss_scale: float | None = None) -> Iterator[None]:
        """Give the predictors the labels of the forward passes inside.

        `loss_scale` is the loss over its batch mean. It is read from the gradient for the usual losses.
        """
        if loss_scale is not None and not loss_scale > 0:
            raise UsageError(f"loss_scale must be positive, not {loss_scale}.")
        before = self._context()
        self._set(before._replace(labels=labels, loss_scale=loss_scale))
        try:
            yield
        finally:
            self._set(before)

    def diagnose(self, inputs: Any, labels: Any, loss: Loss = default_loss) -> dict[str, float]:
        """Each cut's synthetic gradient against full backprop's on one batch. Training is not affected."""
        passes: list[Pass] = []
        modes = self.training, self._model_mode
        with self.conditioned_on(labels), untouched(self, training=True), torch.enable_grad():
            try:
                self._set(self._context()._replace(recorded=passes))
                output = call_with(self.model, inputs)
            finally:
                self.training, self._model_mode = modes
            activations, result = passes[0].activations, main_output(output)
            scale = self.predictors.loss_scale.copy().watch(result, labels)
            every = [tensor for tensors in activations.values() for tensor in tensors]
            true = iter(torch.autograd.grad(loss(output, labels), every, allow_unused=True))
            measures = {}
            for cut in self.predictors.cuts:
                weight = scale.value / cut.predictor.terms(activations[cut.name])
                prediction = cut.predictor(detached(activations[cut.name]), labels)
                synthetic = [each * weight for each in prediction.gradients]
                measures |= agreement(cut.name, synthetic, [next(true) for _ in synthetic])
                if cut.last_error is not None:
                    measures[f"cut/{cut.name}/predictor_loss"] = cut.last_error.item()
        return measures

    def remove(self) -> nn.Module:
        """Take the cuts out, thaw what `tied="freeze"` froze, and return the plain model."""
        for handle in self._handles:
            handle.remove()
        vars(self.model).pop(DECOUPLED_MARK, None)
        for parameter in self._frozen:
            parameter.requires_grad_(True)
        return self.model

    def _context(self) -> _Context:
        return _CONTEXTS.get({}).get(id(self), _Context())

    def _set(self, context: _Context) -> None:
        others = {key: each for key, each in _CONTEXTS.get({}).items() if key != id(self)}
        _CONTEXTS.set({**others, id(self): context} if any(each is not None for each in context) else others)

    def _injecting(self) -> bool:
        # The later of net.train()/eval() and model.train()/eval() decides.
        if self.model.training != self._model_mode:
            self.training = self._model_mode = self.model.training
        return self.training

    @torch.compiler.disable
    def _begin(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        if self._injecting() and torch.is_grad_enabled():
            context = self._context()
            terms = Terms(context.labels, checked_mix(self.backprop_mix))
            self._set(context._replace(current=Pass(terms, tensors_in((args, kwargs)))))

    @torch.compiler.disable
    def _at_cut(self, cut: Cut, module: nn.Module, args: Any, output: Any) -> Any:
        context = self._context()
        if context.current is not None and context.recorded is not None:
            context.current.activations[cut.name], output = tapped(output, cut.positions)
            return output
        if context.current is not None:
            return cut(output, context.current)
        if not (self._injecting() and torch.is_grad_enabled()):
            return None
        # Non-reentrant checkpointing comes here too, but never differentiates what it recomputes.
        message = (
            f"Cut '{cut.name}' ran outside a forward pass of the whole model, so true gradients would cross it. "
            "Call the whole model, and checkpoint with use_reentrant=False."
        )
        return map_tensors(partial(guarded, message=message), output)

    @torch.compiler.disable
    def _end(self, model: nn.Module, args: Any, output: Any) -> Any:
        context = self._context()
        current = context.current
        if current is None:
            return None
        self._set(context._replace(current=None))
        if output is None:  # The forward pass raised.
            return None
        if context.recorded is not None:
            context.recorded.append(current)
            return None
        for cut in self.predictors.cuts:
            if cut.name not in current.activations:
                raise LeakError(
                    f"Cut '{cut.name}' did not run in this forward pass, so nothing would be cut."
                )
        output = self._sealed(output, current)
        current.terms.scale = self.predictors.loss_scale.watch(
            main_output(output), current.terms.labels, context.loss_scale
        )
        return output

    def _sealed(self, output: Any, current: Pass) -> Any:
        """Check this pass's graph, since a leak may depend on the data or on what has been thawed since."""
        last = next(reversed(current.nodes), None)

        def seal(tensor: Tensor) -> Tensor:
            if tensor.grad_fn is None:
                return tensor
            found = crossings(self.model, tensor, current.nodes, current.inputs)
            if found and last in ancestors(tensor.grad_fn):
                raise LeakError(describe(found))
            # An output from an early stage, such as a hidden state, is harmless unless the loss uses it.
            return guarded(tensor, f"The loss uses an early output. {describe(found)}") if found else tensor

        return map_tensors(seal, output)


class _Cuts(nn.Module):
    """All that decoupling adds to a model, so that one `state_dict` saves it."""

    def __init__(self, cuts: Sequence[Cut]) -> None:
        super().__init__()
        self.members = nn.ModuleList(cuts)
        self.cuts = list(cuts)
        self.loss_scale = LossScale()


def decouple(
    model: nn.Module,
    after: After,
    *,
    example: Any,
    num_classes: int | None = None,
    regression: bool = False,
    predictor: PredictorSpec = "auto",
    backprop_mix: float = 0.0,
    tied: str = "refuse",
    seed: int = 0,
) -> Decoupled:
    """Cut `model` after the named modules, and give each cut a predictor.

    `example` is one batch of inputs: a tensor, a tuple of arguments or a dict of keywords. With `num_classes`
    or `regression`, the predictors see the labels given to `conditioned_on`. `tied` says what to do about a
    parameter that both sides of a cut use: "refuse", "freeze" or "untie". `seed` sets the predictors' first
    weights; PyTorch's own generator is left alone.
    """
    checked_mix(backprop_mix)
    trial, frozen = find_cuts(model, after, example, tied)
    cuts = []
    for name in trial.nodes:
        slots = TensorSlots.differentiable(trial.values[name])
        sites = describe_sites(name, slots.tensors, trial.output, num_classes, regression)
        factory = factory_for(predictor, name, trial.nodes)
        # Half-precision models get float32 predictors.
        like = slots.tensors[0]
        made = CutPredictor(sites, factory, seed).to(
            like.device, torch.promote_types(like.dtype, torch.float32)
        )
        cuts.append(Cut(name, slots.positions, made))
    return Decoupled(model, cuts, backprop_mix, frozen)

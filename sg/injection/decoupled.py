"""Decoupled training in the user's own loop."""

import copy
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from sg import torch_internals
from sg.errors import LeakError, UsageError
from sg.injection.cut import Cut, Pass
from sg.injection.declared_loss import DeclaredLoss, same_draws
from sg.injection.guard import guarded
from sg.injection.injector import GradientInjector
from sg.injection.loss_scale import LossScale, Reading
from sg.injection.predictor_hook import PassSettings
from sg.injection.predictor_updates import UpdateCheck
from sg.injection.skipped import Place, floating, watch
from sg.losses import Loss, default_loss, is_regression, main_output
from sg.partition.crossings import ancestors, crossings
from sg.partition.cutting import DECOUPLED_MARK, describe
from sg.partition.probe import fresh_copy, tapped, untouched, whole_graph
from sg.predictors.cut_predictor import agreement
from sg.predictors.head import Head
from sg.predictors.monitor import metric_names
from sg.predictors.rule import SyntheticGradient, checked_mix
from sg.predictors.side_inputs import argument_names, named_inputs
from sg.trees import call_with, detached, map_tensors, tensors_in


class _Context(NamedTuple):
    labels: Any = None
    loss_scale: float | None = None
    current: Pass | None = None
    recorded: list[Pass] | None = None


# By network, and outside it, so that threads do not share labels and a copy of the network holds none.
_CONTEXTS: ContextVar[Mapping[int, _Context]] = ContextVar("sg_contexts")


class Decoupled(nn.Module):
    """A model with synthetic gradients at its cuts, made by `decouple`. It holds the predictors too."""

    def __init__(
        self,
        model: nn.Module,
        cuts: Sequence[Cut],
        backprop_mix: float,
        frozen: Sequence[nn.Parameter],
        stand_ins: Mapping[str, Sequence[Place]],
        loss: Loss | None = None,
    ) -> None:
        super().__init__()
        self.model = model
        self.predictors = _Cuts(cuts)
        self.backprop_mix = checked_mix(backprop_mix)
        self._frozen = list(frozen)
        self._stand_ins = stand_ins
        self._loss_scale = LossScale()
        self._loss = None if loss is None else DeclaredLoss(loss)
        if loss is not None:
            self.predictors.first_labels = _FirstLabels()
        self._argument_names, self._updates = argument_names(model), UpdateCheck()
        self._model_mode = model.training
        setattr(model, DECOUPLED_MARK, True)
        self._handles = [
            model.get_submodule(cut.name).register_forward_hook(partial(self._at_cut, cut)) for cut in cuts
        ]
        self._handles.append(model.register_forward_pre_hook(self._begin, with_kwargs=True))
        places = dict.fromkeys(place for each in stand_ins.values() for place in each)
        self._handles += [watch(model, place, self._note) for place in places]
        self._handles.append(model.register_forward_hook(self._end, always_call=True))
        torch_internals.recompile_for_new_hooks()

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A network that 0.1.0 pickled has none of these.
        added: dict[str, Any] = {
            "_stand_ins": {},
            "_loss": None,
            "_argument_names": (),
            "_updates": UpdateCheck(),
        }
        super().__setstate__(added | state)
        torch_internals.recompile_for_new_hooks()

    @property
    def injectors(self) -> dict[str, GradientInjector]:
        """By cut. A hook on one sees the synthetic gradient, and may replace it."""
        return {cut.name: cut.injector for cut in self.predictors.cuts}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """The model's own `generate`. It needs no gradients, so the cuts do nothing."""
        model: Any = self.model
        with torch.no_grad():
            return model.generate(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name == "hf_device_map":  # the first thing that the Trainer asks of a model
            raise UsageError(
                "transformers.Trainer would save this network under names that from_pretrained does not "
                "know. Use sg.trainer.DecoupledTrainer, which takes the same arguments."
            )
        return super().__getattr__(name)

    def train(self, mode: bool = True) -> Self:
        self._model_mode = mode
        return super().train(mode)

    @contextmanager
    def conditioned_on(self, labels: Any, loss_scale: float | None = None) -> Iterator[None]:
        """Give the predictors the labels of the forward passes inside.

        `loss_scale` states what is otherwise read from the gradient, and checked: the differentiated loss
        over the `loss` given to `decouple` or, without one, over its batch mean.
        """
        if loss_scale is not None and not 0 < loss_scale < math.inf:
            raise UsageError(f"loss_scale must be positive and finite, not {loss_scale}.")
        before = self._context()
        self._set(before._replace(labels=labels, loss_scale=loss_scale))
        try:
            yield
        finally:
            self._set(before)

    def diagnose(
        self, inputs: Any, labels: Any, loss: Loss | None = None, loss_scale: float | None = None
    ) -> dict[str, float]:
        """Each cut's synthetic gradient against full backprop's on one batch. Training is not affected."""
        passes: list[Pass] = []
        modes = self._injecting(), self._model_mode
        with (
            self.conditioned_on(labels),
            untouched(self, loss, training=True),
            whole_graph(),
            torch.enable_grad(),
        ):
            try:
                self._set(self._context()._replace(recorded=passes))
                output = call_with(self.model, fresh_copy(inputs))
            finally:
                self.training, self._model_mode = modes
            activations = passes[0].activations
            if not activations:
                return {}
            settings, loss = passes[0].settings, loss or (self._loss.loss if self._loss else default_loss)
            self._read_loss(output, settings, loss_scale, copy.copy(self._loss_scale))
            every = [tensor for tensors in activations.values() for tensor in tensors]
            true = iter(torch.autograd.grad(loss(output, labels), every, allow_unused=True))
            measures: dict[str, float] = {}
            for cut in (cut for cut in self.predictors.cuts if cut.name in activations):
                arguments = cut.arguments(settings, passes[0].inputs_at[cut.name])
                prediction = cut.predictor(detached(activations[cut.name]), *arguments)
                synthetic = SyntheticGradient.for_loss(prediction, settings.scale.take() or 0.0).gradients
                measures |= agreement(cut.name, synthetic, [next(true) for _ in synthetic])
                if cut.last_error is not None:
                    measures[f"cut/{cut.name}/predictor_loss"] = cut.last_error.item()
        return measures

    def agreement(self) -> dict[str, float]:
        """Each SG's mean cosine with its target, and its norm over the target's, in recent steps."""
        return {
            name: fmean(values)
            for cut in self.predictors.cuts
            if cut.agreements
            for name, values in zip(metric_names(cut.name), cut.recent_agreement(), strict=True)
        }

    def remove(self) -> nn.Module:
        """Take the cuts out, thaw what `tied="freeze"` froze, and return the plain model."""
        if self._handles:
            delattr(self.model, DECOUPLED_MARK)
        while self._handles:
            self._handles.pop().remove()
        while self._frozen:
            self._frozen.pop().requires_grad_(True)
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
        context, current = self._context(), None
        if self._injecting() and torch.is_grad_enabled():
            # A copy, because the caller may refill its tensor of labels before the backward pass.
            inputs = named_inputs(self._argument_names, args) | named_inputs((), kwargs)
            settings = PassSettings(
                fresh_copy(context.labels), checked_mix(self.backprop_mix), fresh_copy(inputs)
            )
            cuts = self.predictors.cuts
            trained = {
                cut.name: (cut.predictor, cut.last_error) for cut in cuts if cut.last_error is not None
            }
            self._updates.look(self.model, trained)
            current = Pass(settings, tensors_in((args, kwargs)))
        self._set(context._replace(current=current))

    @torch.compiler.disable
    def _at_cut(self, cut: Cut, module: nn.Module, args: Any, output: Any) -> Any:
        context = self._context()
        if context.current is not None and context.recorded is not None:
            context.current.inputs_at[cut.name] = cut.side_inputs(output, context.current.settings)
            context.current.activations[cut.name], output = tapped(output, cut.positions)
            return output
        if context.current is not None:
            return cut(output, context.current)
        if not (self._injecting() and torch.is_grad_enabled()):
            return None
        if (node := torch_internals.running_node()) is not None:
            if id(self) in node.metadata:
                return cut(output, Pass(node.metadata[id(self)], []))
            # A non-reentrant checkpoint never differentiates what it recomputes, but wants the same tensors
            # saved as before, and even a frozen stage's output required a gradient then.
            _, output = tapped(output, cut.positions)
        message = (
            f"Cut '{cut.name}' ran outside a forward pass of the whole model, so true gradients would "
            "cross it. Call the model itself, not its parts or its forward method, and nest no reentrant "
            "checkpoints."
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
        injected = {(node, 0) for node in current.nodes}
        for cut in self.predictors.cuts:
            if cut.name not in current.activations:
                self._inject_for_skipped(cut, current, injected)
        output = self._checked_for_leaks(output, current)
        has_state = self._read_loss(output, current.settings, context.loss_scale, self._loss_scale)
        if current.settings.loss is not None and not current.settings.loss.is_fixed:
            # By the backward pass, the loop's own call or a later batch may have changed the loss.
            with same_draws(output):
                for hook in current.hooks:
                    if has_state or not (hook.transformed or hook.cut.updates_itself):
                        hook.early = hook.predict(hook.activations)
        if len(current.nodes) < len(current.activations):
            self._require_frozen_ties(current)
            # A cut ran without gradients. A reentrant checkpoint that reruns it finds its settings there.
            earlier = [tensor.grad_fn for tensor in current.inputs]
            for tensor in _computed(output):
                for node in ancestors(tensor.grad_fn, stop=earlier):
                    if node.name() == "CheckpointFunctionBackward":
                        node.metadata.setdefault(id(self), current.settings)
        return output

    def _read_loss(
        self, output: Any, settings: PassSettings, stated: float | None, reader: LossScale
    ) -> bool:
        """Get ready to read the loss's scale in the backward pass. Returns whether the loss has state."""
        labels, inputs = settings.labels, settings.inputs
        if self._loss is None:
            settings.scale = reader.watch(_computed(output), labels, stated)
            return False
        settings.loss = self._loss.on(output, labels, inputs)
        settings.scale = self._loss.watch(output, labels, inputs) if stated is None else Reading(stated)
        self.predictors.first_labels.note(is_regression(labels, main_output(output)))
        for cut in self.predictors.cuts:
            for head in cut.predictor.modules() if not cut.predictor.sites[0].num_classes else ():
                if isinstance(head, Head):
                    head.skips_norm = bool(self.predictors.first_labels.are_targets)
        return self._loss.objective(output, labels, inputs).has_state

    def _note(self, place: Place, value: Any) -> None:
        current = self._context().current
        if current is not None:
            for tensor in floating(value)[place.position :][:1]:
                current.stand_ins[place] = tensor, tensor._version

    def _inject_for_skipped(self, cut: Cut, current: Pass, injected: set[tuple[Any, int]]) -> None:
        """`injected` holds the outputs of nodes that have an injector, and so need no second one."""
        places = [place for place in self._stand_ins.get(cut.name, ()) if place in current.stand_ins]
        if places:
            (tensor, version), (site, *others) = current.stand_ins[places[0]], cut.predictor.sites
            edge = tensor.grad_fn, tensor.output_nr
            if tensor.grad_fn is None or edge in injected:
                return
            features = tensor.shape[1 if site.is_map else -1] if tensor.ndim == len(site.shape) > 1 else None
            if not others and features == site.features and tensor._version == version:
                cut.attach_to(tensor, current.settings)
                injected.add(edge)
                return
        warnings.warn(
            f"The module before cut '{cut.name}' was skipped and its activation was not found, so in such "
            "passes the layers before it get the next stage's gradient. Cut after a module that always runs.",
            stacklevel=2,
        )

    def _require_frozen_ties(self, current: Pass) -> None:
        """A reentrant checkpoint hides its graph from the check of each pass."""
        unseen = current.activations.keys() - current.nodes.values()
        ties = [tie for cut in self.predictors.cuts if cut.name in unseen for tie in cut.ties]
        if thawed := [tie for tie in ties if self.model.get_parameter(str(tie.parameter)).requires_grad]:
            raise LeakError(describe(thawed))

    def _checked_for_leaks(self, output: Any, current: Pass) -> Any:
        """Check this pass's graph, since a leak may depend on the data or on what has been thawed since."""
        last = next(reversed(current.nodes), None)

        def check(tensor: Tensor) -> Tensor:
            if tensor.grad_fn is None:
                return tensor
            found = crossings(self.model, tensor, current.nodes, current.inputs)
            if found and last in ancestors(tensor.grad_fn):
                raise LeakError(describe(found))
            # An output from an early stage, such as a hidden state, is harmless unless the loss uses it.
            return guarded(tensor, f"The loss uses an early output. {describe(found)}") if found else tensor

        return map_tensors(check, output)


def _computed(output: Any) -> list[Tensor]:
    """Not a returned parameter, which outlives the pass and would gather hooks."""
    return [tensor for tensor in tensors_in(output) if tensor.grad_fn is not None]


class _FirstLabels(nn.Module):
    """Whether they were targets, whose size a head's norm would hide. The engine has its example for this."""

    are_targets: bool | None = None

    def note(self, are_targets: bool) -> None:
        if self.are_targets is None:
            self.are_targets = are_targets

    def get_extra_state(self) -> Tensor:
        return torch.tensor([] if self.are_targets is None else [self.are_targets], dtype=torch.bool)

    def set_extra_state(self, state: Tensor) -> None:
        self.are_targets = next(iter(state.tolist()), None)


class _Cuts(nn.Module):
    """All that decoupling adds to a model, so that one `state_dict` saves it."""

    first_labels: _FirstLabels

    def __init__(self, cuts: Sequence[Cut]) -> None:
        super().__init__()
        self.members = nn.ModuleList(cuts)
        self.cuts = list(cuts)

"""Makes stages from a model, its cuts and an example."""

import logging
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sg import torch_internals
from sg.errors import UsageError
from sg.injection.loss_scale import LossScale
from sg.losses import Loss, default_loss, is_regression, labelled_share, main_output, task_loss
from sg.methods.base import Worker
from sg.operations import OperationCounter
from sg.partition.probe import Trial, fresh_copy, trainable, untouched, whole_graph
from sg.partition.sites import describe_sites
from sg.partition.splitting import Split, split
from sg.predictors import Site
from sg.predictors.objective import Objective
from sg.predictors.side_inputs import argument_names, named_inputs, passed_along
from sg.stages.output_scalars import OutputScalars, find_scalars
from sg.stages.part import Part, Settings
from sg.stages.stage import Stage
from sg.stages.stand_in_loss import StandInLoss
from sg.trees import call_with, detached, tensors_in

log = logging.getLogger(__name__)
# Label smoothing and mild class weights stay above this.
_LEAST_COSINE = 0.9


def split_for(
    model: nn.Module, cuts: Sequence[str], example: tuple[Any, Any], loss: Loss, end_to_end: bool
) -> Split:
    return split(model, cuts, example[0], partial(task_loss, loss, labels=example[1]), end_to_end)


class Heads(NamedTuple):
    """What one stage's predictors are told."""

    sites: Sequence[Site]
    stand_in: StandInLoss | None


def assemble(
    parts: Split,
    trial: Trial,
    example: tuple[Any, Any],
    loss: Loss,
    num_classes: int | None,
    settings: Settings,
    device: torch.device,
    has_heads: bool,
) -> tuple[list[Stage], list[Heads]]:
    """The stages, and what their predictors were told in release 0.1.0: the labels, and nothing else."""
    model, result, labels = parts.model, main_output(parts.output), example[1]
    if num_classes is None and isinstance(labels, Tensor) and not labels.is_floating_point():
        is_column = labels.shape == (*result.shape[:-1], 1) != result.shape
        num_classes = result.shape[-1] if is_column or labels.shape == result.shape[:-1] else None
    regression = num_classes is None and is_regression(labels, result)
    names = argument_names(model)
    arguments = named_inputs(names, example[0])
    scale, objective, gradient = _study_loss(model, loss, example)
    scalars = OutputScalars()
    if has_heads and loss is not default_loss:
        scalars = find_scalars(objective, parts.output, example, partial(_output_for, model))
    stand_ins: list[StandInLoss | None] = []
    former = []
    for boundary, crossing in zip(parts.boundaries, parts.crossing, strict=True):
        # The trial's graph is in one piece and reaches frozen weights too, which tell the axes apart.
        whole = dict[Any, Tensor](enumerate(tensors_in(trial.values[boundary.cut])))
        activations = [_if_alike(whole.get(label), tensor) for label, tensor in crossing.items()]
        inputs = arguments if parts.paused else passed_along(trial.values[boundary.cut], crossing)
        output = _if_alike(trial.output, result)
        describe = partial(
            describe_sites, boundary.cut, activations, output, num_classes, regression, model, inputs
        )
        sites, stand_in = describe(), None
        former.append(Heads([replace(each, shares_readout=False, padding=None) for each in sites], None))
        if has_heads:
            headed = describe(trial.returned)
            if loss is not default_loss or not all(map(_labels_suffice, headed)):
                stand_in = StandInLoss(objective, parts.output, headed, labels, inputs, scalars)
                stand_in = stand_in if any(site.outputs for site in stand_in.sites) else None
                sites = sites if stand_in is None else stand_in.sites
                if stand_in is None and loss is not default_loss:
                    fits = _is_like_default(gradient, result, labels)
                    sites = [replace(each, default_loss_fits=fits) for each in sites]
                    log.warning(
                        f"At cut '{boundary.cut}' no head can make all that the loss reads, so predictors "
                        "there cannot run it. Compute it outside the model, from the output and the labels."
                    )
        boundary.sites = dict(zip(crossing, sites, strict=True))
        stand_ins.append(stand_in)
    parts.crossing, parts.output = [], None
    stages = []
    for submodel, effects, stand_in in zip(parts.submodels, parts.effects, [*stand_ins, None], strict=True):
        module = submodel.module
        if submodel.after is None and (own := _own_parameters(loss, model)):
            module = nn.ModuleList([module, own])
        part = Part(str(submodel.index), module, device, settings)
        if effects.draws_in_torch:
            part.uses_rng["forward"] = True
        weights = list(submodel.module.parameters()) or model.parameters()
        is_double = any(each.dtype == torch.float64 for each in weights)
        stages.append(Stage(submodel, part, loss, scale, stand_in, names, is_double))
    return stages, [*former, Heads([], None)]


def _labels_suffice(site: Site) -> bool:
    """Whether a head can give each sample's or token's default loss with no call of the loss itself."""
    return not site.outputs or (site.labelled and (site.per_token or site.outputs[0].layout == "pooled"))


def _if_alike(preferred: Tensor | None, tensor: Tensor) -> Tensor:
    return preferred if preferred is not None and preferred.shape == tensor.shape else tensor


def _own_parameters(loss: Loss, model: nn.Module) -> nn.ParameterList:
    """Those of a loss that is a module, which a plain loop gives to the optimiser beside the model's."""
    in_model = set(model.parameters())
    held = loss.parameters() if isinstance(loss, nn.Module) else ()
    return nn.ParameterList(each for each in held if each.requires_grad and each not in in_model)


def _output_for(model: nn.Module, inputs: Any) -> Any:
    with untouched(model, training=True), whole_graph(), torch.no_grad():
        return call_with(model, fresh_copy(inputs))


def _study_loss(
    model: nn.Module, loss: Loss, example: tuple[Any, Any]
) -> tuple[float, Objective, Tensor | None]:
    """For the example: the loss over its batch mean, how heads can run it, and its gradient at the output."""
    inputs, labels = fresh_copy(example)
    arguments = named_inputs(argument_names(model), inputs)
    with untouched(model, loss, training=True), trainable(model.parameters()), whole_graph():
        output = call_with(model, inputs)
        objective, result = Objective(loss, output, labels, arguments), main_output(output)
        if loss is default_loss or not result.requires_grad:
            return 1.0, objective, None
        torch_internals.RUNNING_PASS.require()
        reading = LossScale().watch(result, labels)
        (gradient,) = torch.autograd.grad(task_loss(loss, output, labels), result, materialize_grads=True)
    return reading.value * float(labelled_share(labels)), objective, gradient


def _is_like_default(gradient: Tensor | None, result: Tensor, labels: Any) -> bool:
    if gradient is None or not isinstance(labels, Tensor):
        return False
    result = result.detach()
    with torch.enable_grad(), suppress(UsageError, IndexError):  # the labels need not fit the default loss
        (plain,) = torch.autograd.grad(default_loss(result.requires_grad_(), labels), result)
        return bool(F.cosine_similarity(gradient.flatten(), plain.flatten(), 0, eps=0) > _LEAST_COSINE)
    return False


class Cost(NamedTuple):
    """Roughly, a third of a stage's floating-point operations in a step."""

    model: float
    helpers: float


def cut_cost(costs: Sequence[Cost]) -> float:
    """Of the helpers at an average cut, as a share of the model's cost."""
    return fmean([each.helpers for each in costs[:-1]] or [0]) / max(sum(each.model for each in costs), 1)


def stage_costs(parts: Split, workers: Sequence[Worker], example: tuple[Any, Any]) -> list[Cost]:
    costs, stages = [], [worker.stage for worker in workers]
    helpers = [part.module for stage in stages for part in stage.helpers.values()]
    (value, labels), finish = fresh_copy(example), partial(stages[-1].task_loss, labels=example[1])
    with (
        untouched(parts.model, stages[-1].loss, *helpers, training=True),
        torch.enable_grad(),
        whole_graph(),
        parts.installed(),
    ):
        for stage, worker in zip(stages, workers, strict=True):
            with OperationCounter() as counter:
                outcome = stage.submodel.run(value, finish, input_gradient=True)
            value, activations = detached(outcome.value), detached(outcome.roots)
            del outcome
            costs.append(Cost(counter.total, _helper_cost(worker, activations, labels, value)))
    return costs


def _helper_cost(worker: Worker, activations: Sequence[Tensor], labels: Any, value: Any) -> int:
    """A prediction is counted as it runs, so a critic's backward pass and a shared readout are in it."""
    stage = worker.stage
    if worker.estimate is None or stage.is_last:
        positions = sum(math.prod(site.shape) // site.features for site in stage.sites)
        return (
            2 * positions * sum(each.numel() for part in stage.parts[1:] for each in part.learner.parameters)
        )
    draws = {part: dict(part.uses_rng) for part in stage.parts}
    with OperationCounter() as counter:
        worker.estimate(activations, labels, stage.side_inputs(value))
    for part, known in draws.items():  # what a training step draws is for that step to find out
        part.uses_rng = known
    # A predictor that gets targets is differentiated too. A local head's estimate is its whole step.
    return counter.total if worker.sends_gradient else counter.total // 3

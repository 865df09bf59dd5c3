"""Makes stages from a model, its cuts and an example."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sg import torch_internals
from sg.injection.loss_scale import LossScale
from sg.losses import Loss, default_loss, labelled_share, main_output
from sg.operations import OperationCounter
from sg.partition.probe import Trial, fresh_copy, trainable, untouched, whole_graph
from sg.partition.sites import describe_sites
from sg.partition.splitting import Split, split
from sg.stages.part import Part, Settings
from sg.stages.stage import Stage, task_loss
from sg.stages.summed_loss import SummedLoss, find_sum
from sg.trees import call_with, detached, tensors_in


def split_for(
    model: nn.Module, cuts: Sequence[str], example: tuple[Any, Any], loss: Loss, end_to_end: bool
) -> Split:
    return split(model, cuts, example[0], partial(task_loss, loss, labels=example[1]), end_to_end)


def assemble(
    parts: Split,
    trial: Trial,
    example: tuple[Any, Any],
    loss: Loss,
    num_classes: int | None,
    settings: Settings,
    device: torch.device,
) -> list[Stage]:
    model, result, labels = parts.model, main_output(parts.output), example[1]
    floating = isinstance(labels, Tensor) and labels.is_floating_point()
    if num_classes is None and isinstance(labels, Tensor) and not floating:
        is_column = labels.shape == (*result.shape[:-1], 1) != result.shape
        num_classes = result.shape[-1] if is_column or labels.shape == result.shape[:-1] else None
    regression = num_classes is None and floating and labels.numel() == result.numel()
    for boundary, crossing in zip(parts.boundaries, parts.crossing, strict=True):
        # The trial's graph is in one piece and reaches frozen weights too, which tell the axes apart.
        whole = dict[Any, Tensor](enumerate(tensors_in(trial.values[boundary.cut])))
        activations = [_if_alike(whole.get(label), tensor) for label, tensor in crossing.items()]
        sites = describe_sites(
            boundary.cut, activations, _if_alike(trial.output, result), num_classes, regression
        )
        boundary.sites = dict(zip(crossing, sites, strict=True))
    scale, summed = _read_scale(model, loss, example)
    parts.crossing, parts.output = [], None
    stages = []
    for submodel, effects in zip(parts.submodels, parts.effects, strict=True):
        module = submodel.module
        if submodel.after is None and (own := _own_parameters(loss, model)):
            module = nn.ModuleList([module, own])
        part = Part(str(submodel.index), module, device, settings)
        if effects.draws_in_torch:
            part.uses_rng["forward"] = True
        weights = list(submodel.module.parameters()) or model.parameters()
        is_double = any(each.dtype == torch.float64 for each in weights)
        stages.append(Stage(submodel, part, loss, scale, summed, is_double))
    return stages


def _if_alike(preferred: Tensor | None, tensor: Tensor) -> Tensor:
    return preferred if preferred is not None and preferred.shape == tensor.shape else tensor


def _own_parameters(loss: Loss, model: nn.Module) -> nn.ParameterList:
    """Those of a loss that is a module, which a plain loop gives to the optimiser beside the model's."""
    in_model = set(model.parameters())
    held = loss.parameters() if isinstance(loss, nn.Module) else ()
    return nn.ParameterList(each for each in held if each.requires_grad and each not in in_model)


def _read_scale(model: nn.Module, loss: Loss, example: tuple[Any, Any]) -> tuple[float, SummedLoss | None]:
    """The loss over its batch mean for the example, and how that grows with the batch."""
    if loss is default_loss:
        return 1.0, None
    torch_internals.RUNNING_PASS.require()
    inputs, labels = fresh_copy(example)
    with untouched(model, loss, training=True), trainable(model.parameters()), whole_graph():
        output = call_with(model, inputs)
        result = main_output(output)
        if not result.requires_grad:
            return 1.0, None
        reading = LossScale().watch(result, labels)
        torch.autograd.grad(task_loss(loss, output, labels), result, allow_unused=True, retain_graph=True)
        scale = reading.value * float(labelled_share(labels))
        return scale, find_sum(loss, output, labels, scale)


def stage_costs(parts: Split, stages: Sequence[Stage], example: tuple[Any, Any]) -> list[float]:
    """Roughly, each stage's floating-point operations in a forward pass, with those of its helpers."""
    costs = []
    value, finish = fresh_copy(example[0]), partial(stages[-1].task_loss, labels=example[1])
    with (
        untouched(parts.model, stages[-1].loss, training=True),
        torch.enable_grad(),
        whole_graph(),
        parts.installed(),
    ):
        for stage in stages:
            with OperationCounter() as counter:
                value = detached(stage.submodel.run(value, finish, input_gradient=True).value)
            positions = sum(math.prod(site.shape) // site.features for site in stage.sites)
            weights = sum(each.numel() for part in stage.parts[1:] for each in part.learner.parameters)
            costs.append(float(counter.total + 2 * positions * weights))
    return costs

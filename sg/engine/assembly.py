"""Makes stages from the pieces of a model, by running them once on an example."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sg import torch_internals
from sg.errors import LeakError, UsageError
from sg.injection.loss_scale import LossScale
from sg.losses import Loss, default_loss, labelled_share, main_output
from sg.methods.base import Worker
from sg.operations import OperationCounter
from sg.partition.crossings import ancestors
from sg.partition.probe import fresh_copy, trainable, untouched
from sg.partition.sites import describe_sites
from sg.stages.part import Part, Settings
from sg.stages.stage import Stage
from sg.stages.summed_loss import find_sum
from sg.trees import map_tensors, tensors_in


def assemble(
    model: nn.Module,
    pieces: Sequence[nn.Module],
    cuts: Sequence[str],
    example: tuple[Any, Any],
    loss: Loss,
    num_classes: int | None,
    settings: Settings,
    device: torch.device,
) -> list[Stage]:
    _refuse_sharing(model, pieces)
    stages = [
        Stage(index, cut, Part(str(index), piece, device, settings), loss)
        for index, (piece, cut) in enumerate(zip(pieces, [*cuts, None], strict=True))
    ]
    value, labels = fresh_copy(example)
    crossing = []
    learning = {each: name for name, each in model.named_parameters() if each.requires_grad}
    with untouched(model, training=True), trainable(model.parameters()):
        for stage in stages:
            # Each copy has a node of its own, which shows whether any gradient comes back to it.
            value = map_tensors(Tensor.clone, value)
            versions = [(tensor, tensor._version, tensor.grad_fn) for tensor in tensors_in(value)]
            try:
                output = stage.run_module(value)
            except ValueError as error:  # as BatchNorm raises for a batch of one
                raise UsageError(f"In training mode, {stage.name} refused the example. {error}") from error
            stage.overwrites_input = any(tensor._version != version for tensor, version, _ in versions)
            addresses = {tensor.untyped_storage().data_ptr() for tensor in tensors_in(output)}
            stage.outputs_weights = bool(addresses & stage.part.storages)
            crossing.append((tensors_in(output), [node for _, _, node in versions]))
            value = output
            _refuse_reaching(stage, *crossing[-1], learning)
        result = main_output(value)
        reading = LossScale().watch(result, labels)
        total = stages[-1].task_loss(value, labels)
        if not isinstance(total, Tensor) or total.ndim or total.grad_fn is None:
            raise UsageError(
                "The loss must be one number, a mean or a sum, and depend on the model's weights."
            )
        _refuse_reaching(stages[-1], [total], crossing[-1][1], learning)
        used = set(ancestors(total.grad_fn))
        scale, summed = 1.0, None
        if loss is not default_loss and result.requires_grad:
            torch_internals.RUNNING_PASS.require()
            torch.autograd.grad(total, result, allow_unused=True, retain_graph=True)
            scale = reading.value * float(labelled_share(labels))
            summed = find_sum(loss, value, labels, scale)
    floating = isinstance(labels, Tensor) and labels.is_floating_point()
    if num_classes is None and isinstance(labels, Tensor) and not floating:
        is_column = labels.shape == (*result.shape[:-1], 1) != result.shape
        num_classes = result.shape[-1] if is_column or labels.shape == result.shape[:-1] else None
    regression = num_classes is None and floating and labels.numel() == result.numel()
    for before, after, (tensors, _), (_, nodes) in zip(
        stages, stages[1:], crossing, crossing[1:], strict=False
    ):
        before.exits = after.entries = [position for position, node in enumerate(nodes) if node in used]
        carrying = [tensors[position] for position in before.exits]
        before.sites = describe_sites(str(before.cut), carrying, result, num_classes, regression)
    for stage in stages:
        stage.loss_scale, stage.summed = scale, summed
        weights = list(stage.part.module.parameters()) or model.parameters()
        stage.is_double = any(each.dtype == torch.float64 for each in weights)
    return stages


def _refuse_sharing(model: nn.Module, pieces: Sequence[nn.Module]) -> None:
    names = {parameter: name for name, parameter in model.named_parameters()}
    owners: dict[nn.Parameter, int] = {}
    for index, piece in enumerate(pieces):
        for parameter in piece.parameters():
            if parameter.requires_grad and owners.setdefault(parameter, index) != index:
                raise LeakError(f"Stages {owners[parameter]} and {index} both hold {names.get(parameter)}.")


def _refuse_reaching(
    stage: Stage, results: Sequence[Tensor], entries: Sequence[Any], learning: dict[nn.Parameter, str]
) -> None:
    """A stage differentiates for its own weights only, so any other's gradient would be lost."""
    own = set(stage.part.module.parameters())
    roots = {each.grad_fn for each in results} - {None, *entries}
    for node in (node for root in roots for node in ancestors(root, entries)):
        weight: Any = getattr(node, "variable", None)
        if weight in learning and weight not in own:
            raise LeakError(
                f"In {stage.name}, the model or the loss uses {learning[weight]} by a way that goes round "
                "the cuts. Return what the loss needs from the model; for a penalty, use weight decay."
            )


def stage_costs(model: nn.Module, workers: Sequence[Worker], inputs: Any) -> list[float]:
    """Roughly, each stage's floating-point operations in a forward pass, with those of its helpers."""
    costs = []
    value = fresh_copy(inputs)
    with untouched(model, training=True), torch.enable_grad():
        for stage in (worker.stage for worker in workers):
            with OperationCounter() as counter:
                value = fresh_copy(stage.run_module(value))
            positions = sum(math.prod(site.shape) // site.features for site in stage.sites)
            weights = sum(each.numel() for part in stage.parts[1:] for each in part.learner.parameters)
            costs.append(float(counter.total + 2 * positions * weights))
    return costs

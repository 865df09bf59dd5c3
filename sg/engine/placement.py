"""Gives a deferred model's weights, and the stages' helpers, memory on the ranks that need them."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from sg.errors import UsageError
from sg.partition.deferral import TrialValues, allocate, is_matrix, is_placeholder, pending, release
from sg.partition.splitting import Split
from sg.predictors import Site
from sg.stages.stage import Stage


def _matrices(module: nn.Module) -> list[Tensor]:
    return list(filter(is_matrix, (*module.parameters(), *module.buffers())))


def with_trial_values(stages: Sequence[Stage], values: TrialValues) -> None:
    """Until `keep_own_stages`, helpers share the memory of the trial values too."""
    for stage in stages:
        stage.on_add = lambda helper: values.fill(_matrices(helper))


def keep_own_stages(
    split: Split,
    stages: Sequence[Stage],
    own: Collection[int],
    sites: Sequence[Sequence[Site]],
    make_workers: Callable[[], None],
    device: torch.device,
) -> None:
    """`sites` has every description of each stage's cut. Workers are made again, from the true weights."""
    weights = pending(split.model)
    users = stages_using(split, stages)
    kept = [each for each in weights if not users[each].isdisjoint(own)]
    # Heads copy the readout, and the weights that the loss reads.
    readouts = [
        (site.readout, weight, stage in own)
        for stage, described in enumerate(sites)
        for site in described
        for weight in weights
        if site.readout is not None and weight.is_set_to(site.readout)
    ]
    copied: list[Tensor] = [weight for _, weight, is_own in readouts if is_own]
    copied += [each for stage in own for each in _read_by_loss(stages[stage]) if is_placeholder(each)]
    allocate(dict.fromkeys([*kept, *copied]), device)
    for readout, weight, _ in readouts:
        readout.data = weight.data
    for index in own:
        stages[index].on_add = None
        # A new optimiser, since one that copies the first weights has copied the trial values.
        stages[index].part = replace(stages[index].part)
    make_workers()
    for weight in set(weights) - set(kept):
        release(weight)
    for readout, weight, _ in readouts:
        readout.data = weight.data
    for stage in stages:
        vars(stage.part).pop("storages", None)
        if stage.index not in own:
            stage.on_add = _release_matrices
            for part in stage.helpers.values():
                _release_matrices(part.module)


def stages_using(split: Split, stages: Sequence[Stage]) -> dict[Tensor, set[int]]:
    """For each parameter and buffer of the model: the stage that owns it, and those that read it."""
    owners = stage_of_tensors(split, stages)
    return {each: {owner, *split.ownership.readers.get(each, ())} for each, owner in owners.items()}


def stage_of_tensors(split: Split, stages: Sequence[Stage]) -> dict[Tensor, int]:
    owners = dict.fromkeys((*split.model.parameters(), *split.model.buffers()), 0)
    for stage in reversed(stages):
        owners |= dict.fromkeys((*stage.module.parameters(), *stage.module.buffers()), stage.index)
    return owners


def to_meta(model: nn.Module) -> None:
    """Once no stage runs, the meta device says more plainly than NaN that a weight is elsewhere."""
    forms = {
        each: nn.Parameter(torch.empty(each.shape, dtype=each.dtype, device="meta"), each.requires_grad)
        for each in filter(is_placeholder, model.parameters())
    }
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if weight in forms:
                setattr(module, name, forms[weight])


def _release_matrices(module: nn.Module) -> None:
    for tensor in _matrices(module):
        release(tensor)


def _read_by_loss(stage: Stage) -> Iterator[Tensor]:
    if stage.stand_in is None:
        return
    if any(map(is_placeholder, stage.stand_in.objective.returned_weights)):
        raise UsageError(
            "The model returns one of its weights for the loss, which heads cannot copy from a deferred "
            "model. Let the loss read the weight itself, or build the model plainly (train.shard=false)."
        )
    yield from stage.stand_in.objective.weights

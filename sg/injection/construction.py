"""`decouple`: from a model and the names of its cuts to a decoupled network."""

from typing import Any

import torch
from torch import nn

from sg import torch_internals
from sg.errors import UsageError
from sg.injection.cut import Cut
from sg.injection.decoupled import Decoupled
from sg.injection.skipped import stand_ins
from sg.kernels import keep_freed_memory, resolve_kernels
from sg.losses import Loss
from sg.partition.crossings import ancestors, crossings
from sg.partition.cutting import find_cuts, restored_on_failure
from sg.partition.placement import After
from sg.partition.probe import Trial
from sg.partition.sites import describe_sites
from sg.predictors.choice import PredictorSpec, factory_for
from sg.predictors.cut_predictor import CutPredictor
from sg.predictors.head import Head
from sg.predictors.outputs import results
from sg.predictors.rule import checked_mix
from sg.predictors.side_inputs import argument_names, named_inputs, passed_along
from sg.trees import TensorSlots


def decouple(
    model: nn.Module,
    after: After,
    *,
    example: Any,
    loss: Loss | None = None,
    num_classes: int | None = None,
    regression: bool = False,
    predictor: PredictorSpec = "auto",
    backprop_mix: float = 0.0,
    tied: str = "refuse",
    seed: int = 0,
    kernels: str = "auto",
) -> Decoupled:
    """Cut `model` after the named modules, and give each cut a predictor.

    `example` is one batch of inputs: a tensor, a tuple of arguments or a dict of keywords. Critics learn
    under `loss(output, labels)`, with the labels given to `conditioned_on`. With `num_classes` or
    `regression`, other predictors see those labels too. `tied` says what to do about a parameter that both
    sides of a cut use: "refuse", "freeze" or "untie". `seed` sets the predictors' first weights; PyTorch's
    own generator is left alone. `kernels` is as for `Engine`, but for the predictors only.
    """
    checked_mix(backprop_mix)
    torch_internals.RUNNING_NODE.require()
    torch_internals.RUNNING_PASS.require()
    keep_freed_memory()
    with restored_on_failure(model):
        trial, frozen = find_cuts(model, after, example, tied)
        if not trial.nodes:
            raise UsageError(f"after={after!r} gives no cut. sg.survey(model, example) lists the choices.")
        cuts, ties = [], crossings(model, trial.output, {node: name for name, node in trial.nodes.items()})
        for name in trial.nodes:
            every = TensorSlots.differentiable(trial.values[name])
            slots = TensorSlots(every.value, _used(every, trial, name))
            inputs = named_inputs(argument_names(model), example) | passed_along(every.value, every.positions)
            returned = None if loss is None else trial.returned
            sites = describe_sites(
                name, slots.tensors, trial.output, num_classes, regression, model, inputs, returned
            )
            if (num_classes or regression) and not any(site.has_head for site in sites):
                raise UsageError(
                    f"Labels cannot be matched to cut '{name}': its shape {sites[0].shape} and the output's "
                    f"{tuple(trial.output.shape)} start with different batch axes. Use an example of several "
                    "samples, or leave out num_classes and regression."
                )
            made = CutPredictor(sites, factory_for(predictor, name, trial.nodes), seed)
            # Half-precision models get float32 predictors.
            like = slots.tensors[0]
            made.to(like.device, torch.promote_types(like.dtype, torch.float32))
            onednn = resolve_kernels(kernels, like.device, "fp32") == "onednn"
            cuts.append(Cut(name, slots.positions, made, onednn))
            cuts[-1].unused = tuple(set(every.positions) - set(slots.positions))
            cuts[-1].ties = tuple(each for each in ties if each.cut == name and each.parameter)
            _share_readout(cuts[-1], model)
        places = stand_ins(model, list(trial.nodes), example)
    return Decoupled(model, cuts, backprop_mix, frozen, places, loss)


def _used(slots: TensorSlots, trial: Trial, cut: str) -> list[int]:
    """The positions of those tensors at a cut on which an output depends, unlike an attention map."""
    roots = [each for each in (trial.output, *results(trial.returned)) if each.grad_fn is not None]
    edges = {(each.grad_fn, each.output_nr) for each in roots}
    edges |= {edge for root in roots for node in ancestors(root.grad_fn) for edge in node.next_functions}
    return [position for index, position in enumerate(slots.positions) if (trial.nodes[cut], index) in edges]


def _share_readout(cut: Cut, model: nn.Module) -> None:
    """In one process a head can read the model's own weights, and needs no copy."""
    for head, site in zip(cut.predictor.members, cut.predictor.sites, strict=True):
        if isinstance(head, Head) and head.shares_readout and site.readout is not None:
            cut.readout = tuple(each for each in model.parameters() if each.is_set_to(site.readout))
            head.register_buffer("readout", site.readout, persistent=False)

"""`decouple`: from a model and the names of its cuts to a decoupled network."""

from typing import Any

import torch
from torch import nn

from sg import torch_internals
from sg.errors import UsageError
from sg.injection.cut import Cut
from sg.injection.decoupled import Decoupled
from sg.injection.skipped import stand_ins
from sg.kernels import resolve_kernels
from sg.partition.cutting import find_cuts, restored_on_failure
from sg.partition.placement import After
from sg.partition.sites import describe_sites
from sg.predictors.choice import PredictorSpec, factory_for
from sg.predictors.cut_predictor import CutPredictor
from sg.predictors.rule import checked_mix
from sg.trees import TensorSlots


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
    kernels: str = "auto",
) -> Decoupled:
    """Cut `model` after the named modules, and give each cut a predictor.

    `example` is one batch of inputs: a tensor, a tuple of arguments or a dict of keywords. With `num_classes`
    or `regression`, the predictors see the labels given to `conditioned_on`. `tied` says what to do about a
    parameter that both sides of a cut use: "refuse", "freeze" or "untie". `seed` sets the predictors' first
    weights; PyTorch's own generator is left alone. `kernels` is as for `Engine`, but for the predictors only.
    """
    checked_mix(backprop_mix)
    torch_internals.RUNNING_NODE.require()
    torch_internals.RUNNING_PASS.require()
    with restored_on_failure(model):
        trial, frozen = find_cuts(model, after, example, tied)
        if not trial.nodes:
            raise UsageError(f"after={after!r} gives no cut. sg.survey(model, example) lists the choices.")
        cuts = []
        for name in trial.nodes:
            slots = TensorSlots.differentiable(trial.values[name])
            sites = describe_sites(name, slots.tensors, trial.output, num_classes, regression)
            if (num_classes or regression) and not any(site.labelled for site in sites):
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
        places = stand_ins(model, list(trial.nodes), example)
    return Decoupled(model, cuts, backprop_mix, frozen, places)

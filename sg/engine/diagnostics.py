"""Compares each cut's synthetic gradient with the one that full backprop gives."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sg.methods.base import Worker
from sg.partition.paused import portable
from sg.partition.probe import untouched
from sg.partition.splitting import Split
from sg.partition.submodel import Outcome
from sg.predictors.cut_predictor import agreement
from sg.trees import detached, map_tensors


class Findings(NamedTuple):
    measures: dict[str, float]
    gradients: Sequence[Tensor | None]
    """For the stage before."""
    generator: Tensor


def diagnose(
    parts: Split,
    workers: Sequence[Worker],
    value: Any,
    labels: Any,
    generator: Tensor | None = None,
    rest: Callable[[Any, Any, Tensor], Findings] | None = None,
) -> Findings:
    """`workers` may be a run of the stages. `rest` then diagnoses the later ones, on their ranks.

    The state of the CPU's `generator` goes along, so that the draws are those of a single process.
    """
    stages = [worker.stage for worker in workers]
    helpers = [part.module for stage in stages for part in stage.helpers.values()]
    finish = partial(stages[-1].task_loss, labels=stages[-1].moved(labels))
    with ExitStack() as contexts:
        contexts.enter_context(parts.installed())
        contexts.enter_context(untouched(parts.model, stages[-1].loss, *helpers, training=True))
        contexts.enter_context(torch.enable_grad())
        if generator is not None:
            torch.set_rng_state(generator)
        outcomes, value = list[Outcome](), map_tensors(Tensor.clone, value)
        for stage in stages:
            with stage.part.settings.precision(stage.part.device):
                outcomes.append(stage.submodel.run(stage.moved(value), finish, input_gradient=True))
            value = detached(outcomes[-1].value)
        if rest is None:
            measures: dict[str, float] = {}
            true: Sequence[Tensor | None] = [torch.ones_like(outcomes[-1].outputs["loss"])]
        else:
            measures, true, generator = rest(portable(value, stored=False), labels, torch.get_rng_state())
            torch.set_rng_state(generator)
        for worker, outcome in zip(reversed(workers), reversed(outcomes), strict=True):
            true = worker.stage.moved(true)
            if worker.estimate is not None and not worker.stage.is_last:
                activations = detached(outcome.roots)
                inputs = worker.stage.side_inputs(outcome.value)
                synthetic = worker.estimate(activations, worker.stage.moved(labels), inputs)
                measures = agreement(str(worker.stage.cut), synthetic, true) | measures
            true = _input_gradients(outcome, true) if outcome.inputs else []
        return Findings(measures, true, torch.get_rng_state())


def _input_gradients(outcome: Outcome, arriving: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
    pairs = zip(outcome.roots, arriving, strict=True)
    used = [(output, gradient) for output, gradient in pairs if gradient is not None and output.requires_grad]
    if not used:
        return [None] * len(outcome.inputs)
    roots, seeds = zip(*used, strict=True)
    return torch.autograd.grad(roots, outcome.inputs, seeds, allow_unused=True)

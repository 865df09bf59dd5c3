"""Compares each cut's synthetic gradient with the one that full backprop gives."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from sg.methods.base import Worker
from sg.partition.probe import tapped, untouched
from sg.predictors.cut_predictor import agreement
from sg.trees import detached, map_tensors


def diagnose(model: nn.Module, workers: Sequence[Worker], value: Any, labels: Any) -> dict[str, float]:
    *early, last = workers
    if all(worker.estimate is None for worker in early):
        return {}
    with ExitStack() as contexts:
        for module in (model, *(part.module for worker in workers for part in worker.stage.helpers.values())):
            contexts.enter_context(untouched(module, training=True))
        contexts.enter_context(torch.enable_grad())
        taps = []
        for stage in (worker.stage for worker in workers):
            with stage.part.settings.precision(stage.part.device):
                value = stage.run_module(stage.moved(map_tensors(Tensor.clone, value)))
            activations, value = tapped(value, stage.exits)
            taps.append(activations)
        every = [tap for activations in taps for tap in activations]
        with last.stage.part.settings.precision(last.stage.part.device):
            loss = last.stage.task_loss(value, last.stage.moved(labels))
        true = iter(torch.autograd.grad(loss, every, allow_unused=True))
        measures: dict[str, float] = {}
        for worker, activations in zip(early, taps, strict=False):
            gradients = [next(true) for _ in activations]
            if worker.estimate is not None:
                synthetic = worker.estimate(detached(activations), worker.stage.moved(labels))
                measures |= agreement(str(worker.stage.cut), synthetic, gradients)
    return measures

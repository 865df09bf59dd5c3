"""The model's scores on a validation or test split."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sg.data import Split
from sg.data.base import Task
from sg.engine import Engine
from sg.losses import default_loss, main_output
from sg.randomness import seeded
from sg.runs.config import Config
from sg.runs.config.components import build_function

Metric = Callable[[Any, Tensor], Any]


class Evaluator:
    def __init__(self, config: Config, task: Task) -> None:
        self._config = config
        self._metrics: dict[str, Metric] = {
            "loss": default_loss if config.loss is None else build_function("loss", config.loss)
        }
        if task == "classification":
            self._metrics["error"] = _error_percent
        if task == "language":
            self._metrics["bits_per_character"] = _bits
        for name, spec in config.metrics.items():
            self._metrics[name] = build_function(f"metrics.{name}", spec)

    def __call__(self, engine: Engine, split: Split | None, stop: Callable[[], bool]) -> dict[str, float]:
        """Each metric's mean over the samples. The means are incomplete if `stop` became true."""
        if split is None:
            return {}
        config = self._config
        totals, samples = dict.fromkeys(self._metrics, 0.0), 0
        with seeded(config.seed, "evaluation", device=torch.device(config.device)), engine.evaluating():
            for x, y in split.evaluation_batches(config.train.batch_size, device=config.device):
                output = engine.predict(x)
                for name, metric in self._metrics.items():
                    totals[name] += float(metric(output, y)) * len(y)
                samples += len(y)
                if stop():
                    break
        means = {name: total / samples for name, total in totals.items()}
        if "bits_per_character" in means:
            means["perplexity"] = torch.tensor(means["bits_per_character"], dtype=torch.float64).exp2().item()
        return means


def _error_percent(output: Any, y: Tensor) -> float:
    return 100 * int((main_output(output).argmax(-1) != y).sum()) / y.numel()


def _bits(output: Any, y: Tensor) -> float:
    return float(default_loss(output, y)) / math.log(2)

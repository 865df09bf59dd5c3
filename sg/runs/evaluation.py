"""The model's scores on a validation or test split, as means over the labels that count."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sg.data import Data, Split
from sg.engine import Engine
from sg.losses import IGNORED_LABEL, default_loss, main_output
from sg.randomness import seeded, seeded_globals
from sg.runs.config import Config
from sg.runs.config.components import build_function
from sg.trees import map_tensors, tensors_in

Metric = Callable[[Any, Any], Any]


class _Part(NamedTuple):
    """One batch's share of a score."""

    value: float
    labels: float
    samples: int


class Evaluator:
    def __init__(self, config: Config, data: Data) -> None:
        self._config, self._task, self._bits = config, data.task, f"bits_per_{data.unit}"
        self.functions: dict[str, Metric] = {
            "loss": default_loss if config.loss is None else build_function("loss", config.loss),
            **{name: build_function(f"metrics.{name}", spec) for name, spec in config.metrics.items()},
        }
        built_in = {"classification": ["error"], "language": [self._bits, "perplexity"]}
        self.names = [*self.functions, *built_in.get(data.task, [])]
        self._ignored = _setting(self.functions["loss"], "ignore_index", IGNORED_LABEL)

    def __call__(self, engine: Engine, split: Split | None, stop: Callable[[], bool]) -> dict[str, float]:
        """The means are incomplete if `stop` became true."""
        if split is None:
            return {}
        config = self._config
        parts: dict[str, list[_Part]] = {}
        summed: dict[str, bool] = {}
        key, device = (config.seed, "evaluation"), torch.device(config.device)
        with seeded_globals(*key), seeded(*key, device=device), engine.predicting() as predict:
            for x, y in split.evaluation_batches(config.train.batch_size, device=config.device):
                output = predict(x)
                samples = next((len(each) for each in tensors_in((y, x, output)) if each.ndim), 1)
                for name, function in self.functions.items():
                    labels = self._count(function, output, y, samples)
                    if name == "loss":
                        value = float(function(output, y))
                    else:
                        value = _on_counted(function, output, y, self._ignored) if labels else math.nan
                    if name not in summed and value and math.isfinite(value):
                        summed[name] = function is not default_loss and _is_sum(function, output, y)
                    parts.setdefault(name, []).append(_Part(value, labels, samples))
                for name, part in self._built_in(output, y).items():
                    parts.setdefault(name, []).append(part)
                if stop():
                    break
        means = {name: _mean(each, summed.get(name, False)) for name, each in parts.items()}
        if self._bits in means:
            means["perplexity"] = torch.tensor(means[self._bits], dtype=torch.float64).exp2().item()
        return means

    def _count(self, function: Metric, output: Any, y: Any, samples: int) -> float:
        """What the function's mean divides by."""
        if count := getattr(function.func if isinstance(function, partial) else function, "count", None):
            return float(count(output, y))
        classes = next((each for each in tensors_in(y) if _holds_classes(each)), None)
        if classes is None:
            return y.numel() if isinstance(y, Tensor) else samples
        counted = classes[classes != _setting(function, "ignore_index", self._ignored)]
        weight = _setting(function, "weight", None)
        weighs_classes = isinstance(function, torch.nn.CrossEntropyLoss | torch.nn.NLLLoss)
        return float(weight[counted].sum()) if weighs_classes and weight is not None else len(counted)

    def _built_in(self, output: Any, y: Any) -> dict[str, _Part]:
        """Nothing where the labels are not classes of the output."""
        if self._task == "regression" or not isinstance(y, Tensor):
            return {}
        logits = main_output(output).float()
        if logits.numel() == y.numel() and logits.shape[1:] in ((), (1,)):  # one logit for two classes
            logits, y = F.pad(logits.reshape(-1, 1), (1, 0)), y.flatten()
        elif y.shape not in (logits.shape[:-1], (*logits.shape[:-1], 1)):
            if y.shape != logits.shape[:1] + logits.shape[2:]:
                return {}
            logits = logits.movedim(1, -1)
        y = y.flatten().long()
        counted = (y != self._ignored) & (y != IGNORED_LABEL)
        logits, y = logits.flatten(0, -2)[counted], y[counted]
        if self._task == "language":
            return {self._bits: _Part(float(F.cross_entropy(logits, y)) / math.log(2), len(y), 1)}
        return {"error": _Part(100 * float((logits.argmax(-1) != y).double().mean()), len(y), 1)}


def _mean(parts: list[_Part], summed: bool) -> float:
    # A loss that needs no labels has a value even if none counts.
    weighed = [(value, labels) for value, labels, _ in parts if labels] or [
        (p.value, p.samples) for p in parts
    ]
    total = sum(value if summed else value * weight for value, weight in weighed)
    return total / sum(weight for _, weight in weighed)


def _holds_classes(labels: Tensor) -> bool:
    return not (
        labels.is_floating_point() or labels.is_complex() or labels.dtype in (torch.bool, torch.uint8)
    )


def _setting(function: Metric, name: str, default: Any) -> Any:
    """An attribute of a class such as PyTorch's losses, or an argument bound to a function."""
    return getattr(function, "keywords", {}).get(name, getattr(function, name, default))


def _tried(function: Metric, output: Any, y: Any) -> float:
    """On a rearranged batch, which the function need not accept."""
    try:
        return float(function(output, y))
    except Exception:
        return math.nan


def _is_sum(function: Metric, output: Any, y: Any) -> bool:
    """As the function says, or else whether copies of the batch multiply its value."""
    if reduction := _setting(function, "reduction", None):
        return reduction == "sum"

    def on_copies(copies: int) -> float:
        repeated = map_tensors(lambda each: torch.cat([each] * copies) if each.ndim else each, (output, y))
        return _tried(function, *repeated) / copies

    once = on_copies(1)
    return bool(once) and all(math.isclose(on_copies(copies), once, rel_tol=0.02) for copies in (2, 3))


def _on_counted(metric: Metric, output: Any, y: Any, ignored: int) -> float:
    """Hides the ignored labels from a metric, unless it depends on where in a sequence a label stands."""
    aligned = isinstance(y, Tensor) and isinstance(output, Tensor) and output.shape[: y.ndim] == y.shape
    if not aligned or not _holds_classes(y) or (counted := y != ignored).all():
        return float(metric(output, y))
    if y.ndim == 1:
        return float(metric(output[counted], y[counted]))
    value = float(metric(output, y))
    order = torch.randperm(y.numel(), generator=torch.Generator().manual_seed(0))
    one_sample = (None,) * (y.ndim - 1)
    shuffled = _tried(
        metric, output.flatten(0, y.ndim - 1)[order][one_sample], y.flatten()[order][one_sample]
    )
    if value and math.isclose(shuffled, value, rel_tol=1e-5):
        return float(metric(output[counted][one_sample], y[counted][one_sample]))
    return value

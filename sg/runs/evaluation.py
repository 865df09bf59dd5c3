"""The model's scores on a validation or test split, over the labels that count."""

import math
from collections.abc import Callable, Sequence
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
from sg.runs.kept_outputs import KeptOutputs, Scored, joined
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
        joinable = [name for name, function in self.functions.items() if _may_hide_weights(name, function)]
        kept = KeptOutputs(bool(joinable))
        key, device = (config.seed, "evaluation"), torch.device(config.device)
        with seeded_globals(*key), seeded(*key, device=device), engine.predicting() as predict:
            for x, y in split.evaluation_batches(config.train.batch_size, device=config.device):
                output = predict(x)
                samples = next((len(each) for each in tensors_in((y, x, output)) if each.ndim), 1)
                for name, function in self.functions.items():
                    labels = self._count(function, output, y, samples)
                    if name == "loss":
                        value = _value(function, output, y)
                    else:
                        value = _on_counted(function, output, y, self._ignored) if labels else math.nan
                    if name not in summed and value and math.isfinite(value):
                        summed[name] = function is not default_loss and _is_sum(function, output, y)
                    parts.setdefault(name, []).append(_Part(value, labels, samples))
                kept.add(output, y, samples)
                for name, part in self._built_in(output, y).items():
                    parts.setdefault(name, []).append(part)
                if stop():
                    break
            means = {name: _mean(each, summed.get(name, False)) for name, each in parts.items()}
            for name in joinable if len(kept.batches) > 1 else ():
                function, values = self.functions[name], [part.value for part in parts[name]]
                if name == "loss" and _is_weighted_mean(function, kept.batches, values):
                    means[name] = _value(function, *joined(kept.batches))
                elif name != "loss" and not (summed.get(name) or _compares_pairs(function, kept.batches[0])):
                    means[name] = _on_counted(function, *joined(kept.batches), self._ignored)
        if self._bits in means:
            means["perplexity"] = torch.tensor(means[self._bits], dtype=torch.float64).exp2().item()
        return means

    def _count(self, function: Metric, output: Any, y: Any, samples: int) -> float:
        """What the function's mean divides by."""
        if count := _own_count(function):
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


def _own_count(function: Metric) -> Metric | None:
    return getattr(function.func if isinstance(function, partial) else function, "count", None)


def _may_hide_weights(name: str, function: Metric) -> bool:
    is_known = function is default_loss or type(function).__module__ == torch.nn.MSELoss.__module__
    return not (_own_count(function) or (name == "loss" and is_known))


def _value(function: Metric, output: Any, y: Any) -> float:
    """A user's function gets copies, which it may overwrite."""
    return float(
        function(*((output, y) if function is default_loss else map_tensors(Tensor.clone, (output, y))))
    )


def _tried(function: Metric, output: Any, y: Any) -> float:
    """On a rearranged batch, which the function need not accept."""
    try:
        return _value(function, output, y)
    except Exception:
        return math.nan


def _is_sum(function: Metric, output: Any, y: Any) -> bool:
    """As the function says, or else whether copies of the batch multiply its value."""
    if reduction := _setting(function, "reduction", None):
        return reduction == "sum"

    once = _tried(function, output, y)
    copied = (_tried(function, *joined([(output, y)] * copies)) / copies for copies in (2, 3))
    return bool(once) and all(math.isclose(each, once, rel_tol=0.02) for each in copied)


def _compares_pairs(metric: Metric, batch: Scored) -> bool:
    """Whether the output holds a number for each pair of the batch's samples, which joining would garble."""
    if not any(each.ndim == 2 and len(each) == each.shape[1] > 1 for each in tensors_in(batch[0])):
        return False
    once, twice = (_tried(metric, *joined([batch] * copies)) for copies in (1, 2))
    return not math.isclose(once, twice, rel_tol=1e-4)


def _is_weighted_mean(loss: Metric, batches: Sequence[Scored], values: Sequence[float]) -> bool:
    """Whether the weights that two batches have when joined also explain them with one given twice."""
    # A batch that is all masked out gives NaN or 0, and has no weight.
    finite = [index for index, value in enumerate(values) if value and math.isfinite(value)]
    if len({values[index] for index in finite}) < 2:
        return False
    low, high = min(finite, key=values.__getitem__), max(finite, key=values.__getitem__)
    once, twice = (_tried(loss, *joined([batches[low], *[batches[high]] * copies])) for copies in (1, 2))
    share = (once - values[low]) / (values[high] - values[low])
    expected = values[low] + (values[high] - values[low]) * 2 * share / (1 + abs(share))
    return 0 < share < 1 and math.isclose(twice, expected, rel_tol=1e-4)


def _on_counted(metric: Metric, output: Any, y: Any, ignored: int) -> float:
    """Hides the ignored labels from a metric, unless it depends on where in a sequence a label stands."""
    aligned = isinstance(y, Tensor) and isinstance(output, Tensor) and output.shape[: y.ndim] == y.shape
    if not aligned or not _holds_classes(y) or (counted := y != ignored).all():
        return _value(metric, output, y)
    if y.ndim == 1:
        return float(metric(output[counted], y[counted]))
    value = _value(metric, output, y)
    order = torch.randperm(y.numel(), generator=torch.Generator().manual_seed(0))
    one_sample = (None,) * (y.ndim - 1)
    shuffled = _tried(
        metric, output.flatten(0, y.ndim - 1)[order][one_sample], y.flatten()[order][one_sample]
    )
    if value and math.isclose(shuffled, value, rel_tol=1e-5):
        return float(metric(output[counted][one_sample], y[counted][one_sample]))
    return value

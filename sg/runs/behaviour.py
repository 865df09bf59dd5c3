"""Whether the user's code still does what it did when a checkpoint was written."""

import hashlib
import math
from collections.abc import Callable, Mapping
from importlib.metadata import version
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sg.data import Data
from sg.randomness import generator_states, seeded, seeded_globals
from sg.runs.evaluation import Metric
from sg.trees import call_with, map_tensors, tensors_in

Probe = dict[str, Any]
Forward = Callable[[Any], Any]
_SAMPLES, _KEPT_OUTPUTS = 16, 2048
# Relative to the outputs' size: with the same arithmetic, with another, and in half precision.
_TIGHT, _LOOSE, _HALF = 1e-3, 1e-2, 1e-1
_OUTLIERS = 0.05  # rounding may flip a few discrete choices, such as a token's expert


def arithmetic(device: torch.device) -> str:
    """Differs between processors and libraries that round or draw differently."""
    with seeded("arithmetic", device=device), torch.no_grad():
        x = F.dropout(torch.randn(8, 8, 24, 24, device=device))
        x = F.conv2d(x, torch.randn(8, 8, 3, 3, device=device)).flatten(1).tanh()
        content = (x @ x.T).cpu().numpy().tobytes()
    on_gpu = device.type == "cuda"
    processor = torch.cuda.get_device_name(device) if on_gpu else torch.backends.cpu.get_cpu_capability()
    setting = repr((version("sg"), torch.__version__, processor, torch.get_num_threads()))
    return hashlib.sha256(setting.encode() + content).hexdigest()[:16]


def sample_of(tensor: Tensor, size: int) -> Tensor:
    flat = tensor.detach().flatten()
    flat = flat[
        torch.arange(min(size, len(flat)), device=flat.device) * len(flat) // min(size, len(flat) or 1)
    ]
    return (flat.abs() if flat.is_complex() else flat).cpu().double()


class Prober:
    """Runs a model that is in evaluation mode, or else its `forward`, and the metrics, on a few samples."""

    def __init__(self, data: Data, batch_size: int, device: torch.device) -> None:
        self._device, self.arithmetic = device, arithmetic(device)
        split = data.train if data.val is None else data.val
        with seeded_globals("probe"):
            self._batch = next(split.evaluation_batches(min(batch_size, _SAMPLES), device=device))

    def probe(
        self,
        model: nn.Module,
        metrics: Mapping[str, Metric],
        forward: Forward | None = None,
        batch: Any = None,
    ) -> Probe:
        x, y = map_tensors(torch.clone, self._batch if batch is None else batch)
        stored = [tensor.to("cpu", copy=True) for tensor in tensors_in((x, y))]
        with (
            seeded_globals("probe"),
            seeded("probe", device=self._device),
            torch.no_grad(),
            torch.autocast(self._device.type, enabled=False),
        ):
            before = generator_states(self._device)
            output = call_with(model, x) if forward is None else forward(x)
            outputs = tensors_in(output)
            return {
                "arithmetic": self.arithmetic,
                "batch": stored,
                "outputs": [sample_of(tensor, _KEPT_OUTPUTS) for tensor in outputs],
                "half": any(
                    each.dtype in (torch.half, torch.bfloat16) for each in (*outputs, *model.parameters())
                ),
                "scores": {name: _score(metric, output, y) for name, metric in metrics.items()},
                "random": not all(map(torch.equal, before, generator_states(self._device))),
            }

    def difference(
        self, stored: Probe, model: nn.Module, metrics: Mapping[str, Metric], forward: Forward | None = None
    ) -> str | None:
        """What behaves otherwise than when `stored` was made, if anything does."""
        if len(stored["batch"]) != len(tensors_in(self._batch)):
            return "the form of a batch"
        tensors = iter(stored["batch"])
        now = self.probe(
            model, metrics, forward, map_tensors(lambda _: next(tensors).to(self._device), self._batch)
        )
        alike = stored["arithmetic"] == self.arithmetic
        if stored["random"] and not alike:  # the draws differ too
            return None
        tolerance = _TIGHT if alike else _HALF if stored["half"] else _LOOSE
        pairs = zip(stored["outputs"], now["outputs"], strict=False)
        if len(stored["outputs"]) != len(now["outputs"]) or not all(
            _close(*pair, tolerance) for pair in pairs
        ):
            return "the model's output"
        for name, score in now["scores"].items():
            then = stored["scores"].get(name, math.nan)
            # A metric may jump when rounding changes a prediction.
            comparable = math.isfinite(then) and (alike or name == "loss")
            if comparable and not math.isclose(score, then, rel_tol=tolerance, abs_tol=tolerance / 100):
                return "the loss" if name == "loss" else f"metrics.{name}"
        return None


def _score(metric: Metric, output: Any, labels: Any) -> float:
    try:
        return float(metric(output, labels))
    except Exception:  # so few samples may not suit it, and validation reports a real fault
        return math.nan


def _close(then: Tensor, now: Tensor, tolerance: float) -> bool:
    if then.shape != now.shape or not then.numel():
        return then.shape == now.shape
    # The median, since a masked logit is huge.
    typical = float(then.abs().nan_to_num(0, 0).median())
    close = torch.isclose(now, then, rtol=tolerance, atol=tolerance * typical + 1e-6, equal_nan=True)
    return float((~close).double().mean()) <= _OUTLIERS

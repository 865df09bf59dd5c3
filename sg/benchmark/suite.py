"""Runs the chosen cases, and writes the results after each."""

import gc
import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from time import monotonic
from typing import Any

import torch

from sg.benchmark.cases import CASES
from sg.benchmark.contenders import checks, contenders, method_contenders, recipe_contenders
from sg.benchmark.hugging_face import MODELS, hugging_face_contenders
from sg.benchmark.measure import measure
from sg.benchmark.recurrent import recurrent_contenders, text_contenders
from sg.benchmark.resources import product_rate, step_operations
from sg.benchmark.tables import table
from sg.benchmark.workload import Trainer, Workload
from sg.cuda_numerics import repeatable_cudnn
from sg.errors import UsageError, unknown
from sg.kernels import processor_name

FORMAT_VERSION = 1
# Comparisons that have contenders of their own.
EXTRAS: dict[str, tuple[str, tuple[int, ...], Callable[[Workload], dict[str, Trainer]]]] = {
    "recurrent": ("LSTM in windows of 4 rows", (64, 512), recurrent_contenders),
    "recurrent-text": ("LSTM on tokens, with a carried state", (32, 256), text_contenders),
    "methods": ("Every method on the FCN", (256,), method_contenders),
    "recipe": ("The recipe's settings on the FCN", (32, 1024), recipe_contenders),
    **{
        name: (f"{kind} of four blocks", (2, 16), partial(hugging_face_contenders, name))
        for name, (kind, _, _) in MODELS.items()
        if find_spec("transformers")
    },
}
GROUPS = [*CASES, *EXTRAS]
"""The cases that run if none is named. Compiling is slow, and needs a C++ compiler."""
if "llama" in EXTRAS:
    EXTRAS["compiled"] = (
        "Llama with torch.compile",
        (2, 16),
        partial(hugging_face_contenders, "llama", compiled=True),
    )
# Under a deadline, a case starts only with time for this many of the longest set-up so far, and its steps.
_SET_UP_MARGIN, _FEWEST_SECONDS = 2, 1.0


def run_benchmark(
    names: Sequence[str],
    batch_sizes: Sequence[int],
    device_name: str,
    seconds: float,
    out: Path | None,
    deadline: float = math.inf,
) -> bool:
    """Whether every check passed. Cases that cannot end by `deadline`, on `time.monotonic`, are left out."""
    for name in names:
        if name not in CASES | EXTRAS:
            raise unknown("case", name, CASES | EXTRAS)
    if device_name == "cuda" and not torch.cuda.is_available():
        raise UsageError("PyTorch sees no GPU.")
    if min(batch_sizes, default=2) < 2 or seconds <= 0:
        raise UsageError("A batch needs at least 2 samples, and --seconds must be positive.")
    device = torch.device(device_name)
    rate = product_rate(device)
    machine = torch.cuda.get_device_name(device) if device.type == "cuda" else processor_name()
    heading = (
        f"{machine}, {torch.get_num_threads()} threads, torch {torch.__version__}, {rate / 1e9:.0f} GFLOP/s\n"
    )
    print(heading)
    entries: list[dict[str, Any]] = []
    cases = [
        (name, size)
        for name in names or GROUPS
        for size in batch_sizes or (CASES[name].batch_sizes if name in CASES else EXTRAS[name][1])
    ]
    for entry in _entries(cases, device, seconds, rate, deadline):
        entries.append(entry)
        print(table(entry), flush=True)
        if out is not None:
            out.mkdir(parents=True, exist_ok=True)
            record = {"format_version": FORMAT_VERSION, "machine": heading.strip(), "cases": entries}
            (out / "bench.json").write_text(json.dumps(record, indent=1))
            (out / "bench.md").write_text("\n".join([heading, *map(table, entries)]))
    for name, size in cases[len(entries) :]:
        print(f"No time was left for {name} at batch {size}.")
    return bool(entries) and all(
        check["passed"] for entry in entries for check in entry.get("checks", {}).values()
    )


def _entries(
    cases: Sequence[tuple[str, int]], device: torch.device, seconds: float, rate: float, deadline: float
) -> Iterator[dict[str, Any]]:
    """As many cases as fit before the deadline. Their timed steps are cut short before any is left out."""
    set_up = 0.0
    for done, (name, size) in enumerate(cases):
        began = monotonic()
        if deadline - began < _SET_UP_MARGIN * set_up + _FEWEST_SECONDS:
            return
        affordable = (deadline - began - _SET_UP_MARGIN * set_up) / (len(cases) - done) - set_up
        share = min(seconds / len(cases), max(_FEWEST_SECONDS, affordable))
        # The baselines get the cuDNN kernels that the engine chooses for itself.
        with _quick_collections(), repeatable_cudnn(device, allow_tf32=False):
            entry = _entry(name, size, device, share, rate)
        set_up = max(set_up, monotonic() - began - share)
        yield entry


def _entry(name: str, size: int, device: torch.device, seconds: float, rate: float) -> dict[str, Any]:
    entry: dict[str, Any] = {"case": name, "batch_size": size}
    if name in EXTRAS:
        entry["title"], _, make = EXTRAS[name]
        trainers = make(Workload("fcn", size, device))
    else:
        workload = Workload(name, size, device)
        trainers = contenders(workload)
        limit = 1e3 * step_operations(workload) / rate
        entry |= {"title": workload.case.title, "limit_ms": limit, "checks": checks(workload)}
    return entry | {"results": measure(trainers, device, seconds)}


@contextmanager
def _quick_collections() -> Iterator[None]:
    """Each turn starts with a garbage collection, which would otherwise walk all of PyTorch's objects."""
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()

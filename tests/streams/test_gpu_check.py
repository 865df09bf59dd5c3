"""The GPU check's own bookkeeping, which needs no GPU."""

import json
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import torch

from sg.benchmark.suite import GROUPS

SCRIPT = Path(__file__).parents[2] / "scripts" / "gpu_check.py"


def test_steps_that_all_hang_end_within_eight_minutes(monkeypatch, tmp_path):
    script, clock = runpy.run_path(str(SCRIPT))["main"].__globals__, [0.0]

    def hang(name, arguments, seconds, folder):
        assert seconds > 30
        clock[0] += seconds + 1
        return {"outcome": "timed out"}

    script.update(run=hang, time=SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(sys, "argv", ["gpu_check.py", str(tmp_path)])
    monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    assert script["main"]() == 1
    assert clock[0] < 8 * 60
    assert list(json.loads((tmp_path / "summary.json").read_text())) == ["tests", "bench", "trace"]
    assert sorted(script["BENCH_CASES"]) == sorted(GROUPS)

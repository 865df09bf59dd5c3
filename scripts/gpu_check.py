"""Runs the GPU tests, the benchmark and an overlap trace, and writes all that they give to one folder.

It takes at most eight minutes, goes on past a failure and downloads nothing.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).resolve().parents[1]
TOTAL_SECONDS = 470
TEST_SECONDS, TRACE_SECONDS = 240, 40
# A step is interrupted this long before it is killed, so that it can write its report.
GRACE_SECONDS = 5
# If time runs out, the last of these are left out.
BENCH_CASES = ["fcn", "fcn-8", "deep", "cnn", "gpt", "recurrent", "fcn-mlp", "resnet", "methods"]
BENCH_CASES += ["llama", "recipe", "recurrent-text", "bert", "vit"]


def run(name: str, arguments: list[str], seconds: float, folder: Path) -> dict[str, Any]:
    print(f"{name}: at most {seconds:.0f} s", flush=True)
    began = time.monotonic()
    with (folder / f"{name}.log").open("w") as log:
        command = [sys.executable, "-u", *arguments]
        process = psutil.Popen(command, cwd=ROOT, stdout=log, stderr=subprocess.STDOUT)
        try:
            outcome = "failed" if process.wait(max(0, seconds - GRACE_SECONDS)) else "passed"
        except psutil.TimeoutExpired:
            outcome = "timed out"
            with suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
                process.send_signal(signal.SIGINT)
                process.wait(GRACE_SECONDS)
        finally:
            with suppress(psutil.NoSuchProcess):
                for each in (*process.children(recursive=True), process):
                    with suppress(psutil.NoSuchProcess):
                        each.kill()
    print(f"{name}: {outcome}; see {log.name}", flush=True)
    return {"outcome": outcome, "seconds": round(time.monotonic() - began, 1)}


def trace(folder: Path) -> None:
    """Time eight stages on their own streams and on one, and draw when each worked."""
    import torch

    from sg.engine import Engine
    from sg.engine.executors import Streams
    from sg.models.fcn import FCN

    batch = torch.randn(256, 784, device="cuda"), torch.randint(10, (256,), device="cuda")
    report: dict[str, Any] = {
        "gpus": [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())],
        "torch": torch.__version__,
        "CUDA_DEVICE_MAX_CONNECTIONS": os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS"),
    }
    for name, concurrent in (("streams", True), ("one-stream", False)):
        executor = Streams(concurrent=concurrent)
        model, cuts = FCN((784,), 10, layers=8), [f"layer{index}" for index in range(1, 8)]
        with Engine(model, cuts, example=batch, executor=executor, device="cuda", trace=True) as engine:
            assert engine.timeline is not None
            engine.run([batch] * 40)
            engine.timeline.spans.clear()
            engine.run([batch] * 100)
            stages = engine.timeline.save(folder / name)
            engine.timeline = None  # its events slow the host down
            began = time.perf_counter()
            engine.run([batch] * 1000)
            report[name] = {
                "steps_per_second": 1000 / (time.perf_counter() - began),
                "stages_at_once": sum(stage["busy_share"] for stage in stages.values()),
                "executor": executor.describe(),
                "stages": stages,
            }
    (folder / "overlap.json").write_text(json.dumps(report, indent=2))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("gpu-check"))
    parser.add_argument("--trace-only", action="store_true", help="run the last step alone, in this process")
    parser.add_argument("--bench-only", type=float, metavar="SECONDS", help="likewise the benchmark")
    options = parser.parse_args()
    folder, deadline = options.folder.resolve(), time.monotonic() + (options.bench_only or TOTAL_SECONDS)
    # With CUDA's default of 8 hardware queues, further streams share one and may not overlap.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    import torch

    if not torch.cuda.is_available():
        parser.exit(2, f"PyTorch {torch.__version__} sees no CUDA device, so there is nothing to check.\n")
    folder.mkdir(parents=True, exist_ok=True)
    if options.trace_only:
        trace(folder)
        return 0
    if options.bench_only:
        from sg.benchmark.suite import run_benchmark

        return int(not run_benchmark(BENCH_CASES, [], "cuda", options.bench_only, folder, deadline))
    summary: dict[str, Any] = {}

    def step(name: str, seconds: float, *arguments: str) -> None:
        summary[name] = run(name, list(arguments), seconds, folder)
        (folder / "summary.json").write_text(json.dumps(summary, indent=2))

    step(
        "tests",
        TEST_SECONDS,
        "-m",
        "pytest",
        "-v",
        "-m",
        "gpu",
        f"--junitxml={folder / 'tests.xml'}",
        "tests/streams/test_on_gpu.py",
        "tests/streams/test_against_cpu.py",
    )
    left = deadline - TRACE_SECONDS - time.monotonic()
    script = str(Path(__file__).resolve())
    step("bench", left, script, "--bench-only", str(left - 2 * GRACE_SECONDS), str(folder))
    step("trace", deadline - time.monotonic(), script, "--trace-only", str(folder))
    return int(any(each["outcome"] != "passed" for each in summary.values()))


if __name__ == "__main__":
    sys.exit(main())

"""Time whole training steps beside the baselines. Put dni-pytorch's folder on PYTHONPATH to include it."""

import argparse
import sys
from pathlib import Path

from sg.errors import UsageError


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m sg.bench", description=__doc__)
    parser.add_argument(
        "cases",
        nargs="*",
        help="fcn, fcn-mlp, fcn-8, deep, cnn, resnet, gpt, recurrent, recurrent-text, methods, recipe "
        "and, with transformers, llama, bert, vit, compiled (default: all but the last)",
    )
    parser.add_argument(
        "--batch", type=int, nargs="+", default=[], help="in place of each case's batch sizes"
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--seconds", type=float, default=300, help="timed steps in all; set-up comes on top")
    parser.add_argument("--out", type=Path, help="a folder for bench.json and bench.md")
    options = parser.parse_args(arguments)

    from sg.benchmark.suite import run_benchmark

    try:
        passed = run_benchmark(options.cases, options.batch, options.device, options.seconds, options.out)
    except UsageError as error:
        parser.error(str(error))
    if not passed:
        sys.exit("A fast path did not give the reference's numbers.")


if __name__ == "__main__":
    main()

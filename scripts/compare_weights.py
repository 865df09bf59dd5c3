"""Train a set of short runs with two commits, and compare their weights bit for bit.

    python scripts/compare_weights.py main                    # main against the working tree
    python scripts/compare_weights.py HEAD~2 HEAD -k gpt dni  # only the runs with gpt or dni in their name

The exit status is 1 if a run differs or fails. Runs on real data are skipped unless SG_DATA_ROOT is set.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

PROJECT = Path(__file__).resolve().parent.parent
Result = dict[str, Any]

# CPU graphs start at about the twelfth step. The kernels are named, because `auto` goes by a measurement.
COMMON = (
    "device=cpu executor=serial train.kernels=default train.steps=24 train.batch_size=16 train.eval_every=0"
)
FCN = "model.width=32 model.dropout=0.1"
GPT = (
    "data=text data.path=narrow.txt data.context=16 "
    "model=gpt model.blocks=2 model.width=16 model.heads=2 model.dropout=0.1"
)
RESNET = "model=resnet model.blocks=3 model.width=4"
RNN = "model=rnn model.width=16 method=recurrent injection.after=[]"
THREADS, BF16 = "executor=threads", "train.precision=bf16"

ON_REAL_DATA = {
    f"experiment/{name}": f"+experiment={name}"
    for name in ("mnist_cdni", "rows_dni", "char_dni", "two_networks")
}
ON_BOTH_EXECUTORS = {
    **{
        f"method/{name}": f"{FCN} method={name}"
        for name in (
            *("backprop", "corrected", "critic", "delayed", "dfa", "dni", "frozen"),
            *("local", "sg_prop", "sobolev", "sparse", "unlocked"),
        )
    },
    "method/delayed-recompute": f"{FCN} method=delayed method.recompute=true",
    "method/local-shared": f"{FCN} method=local method.share_readout=true method.refresh=5",
    "method/dni-delay0": f"{FCN} schedule.delay=0",
    "method/dni-delay3": f"{FCN} schedule.delay=3",
    "model/gpt": GPT,
    "model/resnet": RESNET,
    "bf16/fcn": f"{FCN} {BF16}",
}
RUNS = {
    **{f"experiment/{name}": f"+experiment={name}" for name in ("quickstart", "copy_dni", "repeat_copy_dni")},
    **ON_REAL_DATA,
    **ON_BOTH_EXECUTORS,
    **{f"{name}/threads": f"{line} {THREADS}" for name, line in ON_BOTH_EXECUTORS.items()},
    "method/dni-mix": f"{FCN} method.backprop_mix=0.5",
    "method/dni-warmup": f"{FCN} method.warmup_steps=4 method.handover_steps=4",
    "method/dni-eager": f"{FCN} executor.graphs=false",
    "method/unlocked-sparse": f"{FCN} method=unlocked method.p=0.5",
    "method/recurrent-truncated": f"{RNN} method.synthetic=false",
    "method/accumulate_bp": "model=rnn model.width=8 method=accumulate_bp injection.after=[]",
    "model/hf": "+experiment=tiny_llama data.path=narrow.txt data.context=16",
    "model/cnn": "model=cnn model.channels=8",
    "model/plain_cnn": "model=plain_cnn model.layers=5 model.width=4",
    "model/rnn-lstm": RNN,
    "model/rnn-gru": f"{RNN} model.cell=gru",
    "model/gpt-delayed": f"{GPT} method=delayed",
    "model/gpt-local": f"{GPT} method=local",
    "model/gpt-large-vocabulary": f"{GPT} data.path=wide.txt",
    "model/resnet-delayed-recompute": f"{RESNET} method=delayed method.recompute=true",
    "predictor/mlp": f"{FCN} predictor=mlp predictor.hidden=32",
    "predictor/paper_dni": f"{FCN} predictor=paper_dni predictor.hidden=32",
    "predictor/paper_cdni": f"{FCN} predictor=paper_cdni",
    "predictor/conv": f"{RESNET} predictor=conv",
    "bf16/gpt": f"{GPT} {BF16}",
    "optim/sgd-cosine": f"{FCN} optim=sgd lr_schedule.kind=cosine lr_schedule.warmup=3",
    "optim/adamw": f"{FCN} optim=adamw",
    "loss/regression": f"{FCN} data=hyperplane data.one_hot=true",
    "kernels/onednn": "train.kernels=onednn train.batch_size=64",
    "injection/balanced": f"{FCN} injection=balanced",
}


def overrides(name: str) -> list[str]:
    """A run's own value for a key replaces the common one."""
    return list({word.partition("=")[0]: word for word in f"{COMMON} {RUNS[name]}".split()}.values())


def train_all(tree: Path, names: list[str]) -> None:
    """Writes results.json in the working folder. Uses only public names, which every commit has."""
    sys.path.insert(0, str(tree))
    import sg
    from sg.runs import compose, run

    if not Path(sg.__file__).is_relative_to(tree):
        sys.exit(f"{tree} holds no sg.")
    for file, characters in (("narrow.txt", 31), ("wide.txt", 1103)):
        text = "".join(chr(0x4E00 + (place + place // 7) % characters) for place in range(8000))
        Path(file).write_text(text, encoding="utf-8")
    results: dict[str, Result] = {}
    for name in names:
        try:
            config = compose([*overrides(name), f"out_dir={len(results)}"])
        except sg.UsageError as error:
            results[name] = {"error": str(error), "is_unknown": True}
            continue
        try:
            summary = run(config, progress=False, plot=False)
            graph_steps = summary["engine"]["executor"].get("graph_steps", "-")
            results[name] = {"weights": summary["weights_sha256"], "graph_steps": graph_steps}
        except Exception:
            results[name] = {"error": traceback.format_exc()}
    Path("results.json").write_text(json.dumps(results))


def checked_out(commit: str | None, folder: Path) -> Path:
    if commit is None:
        return PROJECT
    archive = subprocess.run(["git", "archive", commit, "sg", "conf"], cwd=PROJECT, stdout=subprocess.PIPE)
    if archive.returncode:
        sys.exit(f"git cannot read the commit '{commit}'.")
    folder.mkdir()
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    return folder


def train_in_parallel(trees: list[Path], names: list[str], scratch: Path) -> list[dict[str, Result]]:
    """One process for each tree, with one thread for an operation, since threads change the rounding."""
    environment = os.environ | {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    if root := os.environ.get("SG_DATA_ROOT"):
        environment["SG_DATA_ROOT"] = str(Path(root).expanduser().resolve())
    folders = [Path(tempfile.mkdtemp(dir=scratch)) for _ in trees]
    workers = [
        subprocess.Popen(
            [sys.executable, Path(__file__).resolve(), "--worker", tree, *names], cwd=folder, env=environment
        )
        for tree, folder in zip(trees, folders, strict=True)
    ]
    statuses = [worker.wait() for worker in workers]
    if any(statuses):
        sys.exit(f"The training processes ended with the statuses {statuses}.")
    return [json.loads((folder / "results.json").read_text()) for folder in folders]


def report(labels: list[str], first: dict[str, Result], second: dict[str, Result]) -> bool:
    """Prints the table. Whether every run gave the same weights."""
    table = Table("run", *labels, "graph steps", "result", box=None)
    same = 0
    new = [name for name in first if "is_unknown" in first[name] and "weights" in second[name]]
    for name in (name for name in first if name not in new):
        pair = first[name], second[name]
        verdict = "same" if pair[0].get("weights") == pair[1].get("weights") else "DIFFERENT"
        for label, result in zip(labels, pair, strict=True):
            if "error" in result:
                verdict = "FAILED"
                print(f"{name} failed in {label}:\n{result['error']}", file=sys.stderr)
        same += verdict == "same"
        graph_steps = " / ".join(str(result.get("graph_steps", "-")) for result in pair)
        table.add_row(name, *(result.get("weights", "-")[:12] for result in pair), graph_steps, verdict)
    Console(width=120, markup=False).print(table)
    if new:
        print(f"{labels[0]} lacks the options of: {', '.join(new)}.")
    print(f"{same} of {len(first) - len(new)} runs have the same weights.")
    return same == len(first) - len(new) > 0


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("first", help="a commit")
    parser.add_argument("second", nargs="?", help="another commit; default: the working tree")
    parser.add_argument("-k", nargs="+", default=[""], metavar="TEXT", help="only runs with this in the name")
    options = parser.parse_args(arguments)
    names = sorted(name for name in RUNS if any(text in name for text in options.k))
    if not os.environ.get("SG_DATA_ROOT") and (skipped := [name for name in names if name in ON_REAL_DATA]):
        print(f"Skipped, because SG_DATA_ROOT is not set: {', '.join(skipped)}.")
        names = [name for name in names if name not in skipped]
    if not names:
        parser.error(f"No run is left. The runs are: {', '.join(sorted(RUNS))}.")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name).resolve()
        trees = [
            checked_out(options.first, scratch / "first"),
            checked_out(options.second, scratch / "second"),
        ]
        results = train_in_parallel(trees, names, scratch)
    return 0 if report([options.first, options.second or "working tree"], *results) else 1


if __name__ == "__main__":
    if sys.argv[1:2] == ["--worker"]:
        train_all(Path(sys.argv[2]), sys.argv[3:])
    else:
        sys.exit(main(sys.argv[1:]))

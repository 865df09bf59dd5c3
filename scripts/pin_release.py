"""Store small files made by a release in tests/fixtures/VERSION, with what it reached when it resumed them.

    python scripts/pin_release.py CHECKOUT   # an untouched clone at the release's commit

tests/test_releases.py then opens, resumes and reports them. Never make a release's fixtures a second time.
"""

import argparse
import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
import tempfile
import tomllib
from contextlib import chdir, suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

FIXTURES = Path(__file__).resolve().parent.parent / "tests/fixtures"
STOP, END = 6, 12

# With the usual eps, Adam turns a gradient that is only rounding into a whole step.
COMMON = (
    f"device=cpu train.kernels=default train.steps={END} train.batch_size=4 train.log_every=2 "
    "train.checkpoint_every=0 optim.lr=1e-2 optim.eps=1e-3"
)
FCN = "model.layers=3 model.width=6"
GPT = "data=text data.context=4 model=gpt model.blocks=2 model.width=4 model.heads=2"
RESNET = "model=resnet model.blocks=3 model.width=2 injection.every=2"
STOPPED = {
    "dni": f"{FCN} schedule.delay=2",
    "dni-gpt": f"{GPT} data.path=narrow.txt predictor=critic predictor.hidden=4",
    "dni-resnet": f"{RESNET} predictor=conv",
    "delayed-gpt": f"{GPT} data.path=narrow.txt method=delayed",
    "recompute-resnet": f"{RESNET} method=delayed method.recompute=true",
    "recompute-dropout": f"{FCN} model.dropout=0.2 method=delayed method.recompute=true schedule.delay=2",
    "local": f"{FCN} method=local method.hidden=4 method.share_readout=true method.refresh=3",
    "recurrent": ("+experiment=char_dni data.path=narrow.txt data.context=6 model.width=4 model.embedding=4"),
    "large-vocabulary": f"{GPT} data.path=wide.txt model.blocks=1 injection.every=2",
}
FINISHED = "+experiment=quickstart model.layers=3 model.width=6"
SWEEP = f"{COMMON} model.layers=2 model.width=4 predictor=linear method=backprop,dni seed=0,1 out_dir=sweep"


def train(overrides: list[str]) -> dict[str, Any]:
    from sg.runs import compose, run

    return run(compose(overrides), progress=False, plot=False)


def train_until_stopped(overrides: list[str]) -> None:
    from sg.runs import Interrupted, RunFolder

    append = RunFolder.append_metrics

    def append_and_stop(folder: RunFolder, row: dict[str, Any]) -> None:
        append(folder, row)
        if row["step"] == STOP:
            signal.raise_signal(signal.SIGTERM)

    with patch.object(RunFolder, "append_metrics", append_and_stop), suppress(Interrupted):
        train(overrides)


def reached(folder: str | Path) -> dict[str, Any]:
    from sg.runs import RunFolder, load_trained

    run = RunFolder(folder)
    return {
        "weights": load_trained(folder).model.state_dict(),
        "losses": [row["loss"] for row in run.metrics()],
        "test_loss": run.summary()["test_loss"],
    }


def store_runs() -> dict[str, list[str]]:
    """Returns the command that continues each. It extends the finished run."""
    for file, characters, length in (("narrow.txt", 11, 400), ("wide.txt", 1031, 1500)):
        text = "".join(chr(0x100 + (place + place // 1100) % characters) for place in range(length))
        Path(file).write_text(text, encoding="utf-8")
    commands = {
        name: f"{COMMON} {line} out_dir=runs/{name}".split()
        for name, line in (STOPPED | {"finished": FINISHED}).items()
    }
    for name in STOPPED:
        train_until_stopped(commands[name])
    train([*commands["finished"], f"train.steps={STOP}"])
    return commands


def sweep(arguments: list[str]) -> None:
    subprocess.run([sys.executable, "-m", "sg.sweep", *arguments], check=True)


def store_sweep() -> list[str]:
    """Three finished trials and a stopped one. Returns the command."""
    arguments = [*SWEEP.split(), "--jobs=1"]
    sweep(arguments)
    last = json.loads(Path("sweep/sweep.json").read_text())["trials"][-1]
    folder = Path("sweep/trials", last["folder"])
    shutil.rmtree(folder)
    train_until_stopped([*last["overrides"], f"out_dir='{folder}'"])
    return arguments


def store_states() -> None:
    import torch

    programs = runpy.run_path(str(FIXTURES / "programs.py"))
    Path("states").mkdir()
    for name in [*programs["ENGINES"], "decouple"]:
        torch.manual_seed(0)
        batches, file = programs["batches"](END), f"states/{name}.pt"
        first, second = (programs["trainer"](name, batches[0]) for _ in range(2))
        first.run(batches[:STOP])
        torch.save(first.state_dict(), file)
        second.load_state_dict(torch.load(file, weights_only=True))
        losses = second.run(batches[STOP:])["loss"]
        resumed = {"batches": batches[STOP:], "losses": losses, "weights": second.model.state_dict()}
        torch.save(resumed, f"resumed/states-{name}.pt")


def store_pickled() -> None:
    """A whole decoupled network, with a different kind of predictor at each cut."""
    import torch

    import sg

    programs = runpy.run_path(str(FIXTURES / "programs.py"))
    torch.manual_seed(0)
    batches = programs["batches"](END)
    critic, mlp = (partial(kind, hidden=4) for kind in (sg.predictors.Critic, sg.predictors.MLP))
    kinds = {"2": critic, "3": "linear", "4": mlp}
    net = sg.decouple(
        programs["sequential"](),
        list(kinds),
        example=batches[0][0],
        num_classes=programs["CLASSES"],
        predictor=kinds,
        kernels="default",
    )
    programs["OwnLoop"](batches[0], net).run(batches[:STOP])
    Path("pickled").mkdir()
    torch.save(net, "pickled/net.pt")
    loop = programs["OwnLoop"](batches[0], torch.load("pickled/net.pt", weights_only=False))
    losses = loop.run(batches[STOP:])["loss"]
    resumed = {"batches": batches[STOP:], "losses": losses, "weights": loop.net.state_dict()}
    torch.save(resumed, "resumed/pickled-net.pt")


def store_resumed(commands: dict[str, list[str]], sweep_arguments: list[str]) -> None:
    """Resumes copies, so that the fixtures stay as they were stopped."""
    import torch

    resumed = Path("resumed").resolve()
    with tempfile.TemporaryDirectory() as copy, chdir(shutil.copytree(".", copy, dirs_exist_ok=True)):
        for name, overrides in commands.items():
            torch.save(reached(train(overrides)["out_dir"]), resumed / f"runs-{name}.pt")
        sweep(sweep_arguments)
        trials = {path.name: reached(path) for path in sorted(Path("sweep/trials").iterdir())}
        torch.save(trials, resumed / "sweep.pt")


def store_all(checkout: Path) -> None:
    from omegaconf import OmegaConf

    import sg

    if not Path(sg.__file__).is_relative_to(checkout):
        sys.exit(f"{checkout} holds no sg.")
    Path("resumed").mkdir()
    commands, sweep_arguments = store_runs(), store_sweep()
    store_resumed(commands, sweep_arguments)
    store_states()
    store_pickled()
    bench = ["fcn", "--batch", "4", "--seconds", "0.01", "--out", "bench"]
    subprocess.run([sys.executable, "-m", "sg.bench", *bench], check=True)
    conf = {
        file.relative_to(checkout / "conf").with_suffix("").as_posix(): OmegaConf.to_container(
            OmegaConf.load(file)
        )
        for file in [checkout / "conf/config.yaml", *sorted(checkout.glob("conf/*/*.yaml"))]
    }
    Path("conf.json").write_text(json.dumps(conf, indent=1) + "\n")
    lines = {
        "runs": {name: " ".join(words) for name, words in commands.items()},
        "sweep": " ".join(sweep_arguments),
    }
    Path("commands.json").write_text(json.dumps(lines, indent=1) + "\n")


def main(checkout: Path) -> None:
    folder = FIXTURES / tomllib.loads((checkout / "pyproject.toml").read_text())["project"]["version"]
    if folder.exists():
        sys.exit(f"{folder} exists, and a release is pinned only once.")
    # A sweep records the commit that git finds.
    git = {"GIT_DIR": str(checkout / ".git"), "GIT_WORK_TREE": str(checkout)}
    environment = os.environ | git | {"PYTHONPATH": str(checkout), "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, Path(__file__).resolve(), "--worker", checkout]
        subprocess.run(command, cwd=scratch, env=environment, check=True)
        shutil.copytree(scratch, folder, ignore=shutil.ignore_patterns(".lock"))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--worker"]:
        store_all(Path(sys.argv[2]))
    else:
        parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
        parser.add_argument("checkout", type=Path)
        main(parser.parse_args().checkout.resolve())

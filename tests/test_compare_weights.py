import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

PROJECT = Path(__file__).parents[1]
SCRIPT = "scripts/compare_weights.py"
script = runpy.run_path(str(PROJECT / SCRIPT))


@pytest.mark.exhaustive
def test_a_changed_method_is_told_from_an_unchanged_one(tmp_path):
    for folder in ("sg", "conf", "scripts"):
        shutil.copytree(PROJECT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__"))
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "Start"]):
        subprocess.run(["git", *command], cwd=tmp_path, check=True, capture_output=True)
    method = tmp_path / "conf/method/sg_prop.yaml"
    method.write_text(method.read_text().replace("alpha: 0.01", "alpha: 0.02"))

    command = [sys.executable, tmp_path / SCRIPT, "HEAD", "-k", "sg_prop/threads", "frozen/threads"]
    done = subprocess.run(command, capture_output=True, text=True)
    verdicts = {line.split()[0]: line.split()[-1] for line in done.stdout.splitlines() if "method/" in line}
    assert verdicts == {"method/frozen/threads": "same", "method/sg_prop/threads": "DIFFERENT"}, done.stderr
    assert done.returncode == 1


def test_a_run_that_fails_in_both_commits_is_no_match(capsys):
    failed, trained = {"run": {"error": "a crash"}}, {"run": {"weights": "abc"}}
    assert script["report"](["a", "b"], trained, trained)
    assert not script["report"](["a", "b"], failed, failed)
    assert "FAILED" in capsys.readouterr().out


@pytest.mark.parametrize("group", ["experiment", "method", "model"])
def test_the_runs_cover_every_built_in_option(group):
    words = {word.lstrip("+") for name in script["RUNS"] for word in script["overrides"](name)}
    files = ["config", *(word.replace("=", "/") for word in words if word.startswith("experiment="))]
    chosen_in_files = "".join((PROJECT / f"conf/{file}.yaml").read_text() for file in files)
    for option in (PROJECT / "conf" / group).glob("*.yaml"):
        if option.stem == "finetune_distilgpt2":  # it needs a download, and takes minutes
            continue
        assert f"{group}={option.stem}" in words or f"{group}: {option.stem}\n" in chosen_in_files

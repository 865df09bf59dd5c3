import importlib
import inspect
import re
import sys
from pathlib import Path
from types import ModuleType

import pytest

from sg.runs import compose, run

PROJECT = Path(__file__).parents[1]
PAGES = [PROJECT / "README.md", *PROJECT.glob("docs/*.md"), *PROJECT.glob("experiments/**/README.md")]


def run_blocks(page):
    names = {}
    for block in re.findall(r"```python\n(.*?)```", (PROJECT / page).read_text(encoding="utf-8"), re.DOTALL):
        exec(block, names)
    return names


def test_the_engine_page_runs():
    assert run_blocks("docs/engine.md")["engine"].step == 300


def test_the_readme_example_learns():
    assert run_blocks("README.md")["loss"] < 0.3


def test_the_page_on_own_models_runs_and_learns(tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.chdir(tmp_path)
    names = run_blocks("docs/own-models.md")
    assert names["accuracy"] > 0.8
    assert names["measures"]["cut/3/cosine"] > 0
    assert names["weight"].grad.tolist() == [0.5, 0.5]


def test_both_predictors_of_the_guide_learn():
    names = run_blocks("docs/predictors.md")
    for metrics in (names["first"], names["metrics"]):
        assert metrics["loss"][-1] < 0.5 * metrics["loss"][0]
        assert sum(metrics["cut/1/target_cosine"][-20:]) > 20 * 0.2
    assert all(each.grad.any() for each in names["net"].predictors.parameters())


def test_both_methods_of_the_guide_learn_and_its_command_runs(tmp_path, monkeypatch):
    names = run_blocks("docs/own-method.md")
    for losses in (names["sign_losses"], names["late_losses"]):
        assert losses[-1] < 0.5 * losses[0]

    page = (PROJECT / "docs/own-method.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "my_method", ModuleType("my_method"))
    sys.modules["my_method"].LateSign = names["LateSign"]
    Path("conf/method").mkdir(parents=True)
    Path("conf/method/sign.yaml").write_text(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])
    overrides = re.search(r"python -m sg.train -cd conf (.*)", page)[1].split()
    assert run(compose(overrides, config_dir="conf"), plot=False)["status"] == "finished"


def test_the_recipe_page_runs_and_learns():
    assert run_blocks("docs/recipe.md")["losses"][-1] < 0.3


def test_the_hugging_face_page_runs_and_its_checkpoint_has_learned(tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    monkeypatch.chdir(tmp_path)
    names = run_blocks("docs/hugging-face.md")
    assert names["saved"](names["ids"][:8], labels=names["ids"][:8]).loss < 2
    assert names["losses"][-1] < names["losses"][0]
    assert names["continued"].shape == (1, 24)


def test_the_page_on_runs_trains_and_loads(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_blocks("docs/runs.md")
    assert names["rows"][-1]["step"] == names["summary"]["steps"]
    assert (names["predictions"] == names["y"]).float().mean() > 0.8


@pytest.mark.parametrize(
    "package", ["", ".methods", ".predictors", ".engine.executors", ".recurrent", ".optim", ".runs"]
)
def test_the_api_page_lists_exactly_the_public_names(package):
    page = (PROJECT / "docs/api.md").read_text(encoding="utf-8")
    section = page.partition(f"## `sg{package}`\n")[2].partition("\n## ")[0]
    listed = re.findall(r"`(\w+)`", " ".join(re.findall(r"^\| (.*?) \|", section, re.MULTILINE)))
    module = importlib.import_module(f"sg{package}")
    assert set(listed) == {name for name in module.__all__ if not inspect.ismodule(getattr(module, name))}


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(PROJECT)))
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text(encoding="utf-8")):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link

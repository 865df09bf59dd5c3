"""Imports point one way: each package or module of sg imports only from those listed before it."""

import ast
import subprocess
import sys
from pathlib import Path

import sg

SOURCE = Path(sg.__file__).parent
LAYERS = """
    errors limits torch_internals trees randomness saved operations cuda_numerics contention kernels losses
    python_state predictors partition replay injection recurrent optim stages methods engine
    data models runs sweeps reports benchmark
    train cuts sweep report bench trainer
""".split()  # noqa: SIM905


def imported_layers(source, package):
    """Also the imports inside functions and under TYPE_CHECKING."""
    for node in ast.walk(ast.parse(source)):
        names = [each.name for each in node.names] if isinstance(node, ast.Import | ast.ImportFrom) else []
        if isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else []
            names = [".".join([*base, *filter(None, [node.module]), name]) for name in names]
        yield from (name.split(".")[1] for name in names if name.startswith("sg."))


def upward_imports(layer, source, package):
    return [
        each for each in imported_layers(source, package) if each not in LAYERS[: LAYERS.index(layer) + 1]
    ]


def test_imports_point_one_way():
    found = {}
    for path in set(SOURCE.rglob("*.py")) - {SOURCE / "__init__.py"}:
        parts = path.relative_to(SOURCE).with_suffix("").parts
        if upward := upward_imports(parts[0], path.read_text(encoding="utf-8"), ["sg", *parts[:-1]]):
            found["/".join(parts)] = upward
    assert not found


def test_every_form_of_an_upward_import_is_seen():
    source = "import sg.runs.loop\nfrom sg import data, Engine\ndef late():\n    from ..engine import job\n"
    assert upward_imports("methods", source, ["sg", "methods"]) == ["runs", "data", "Engine", "engine"]


def test_import_sg_gives_its_packages_and_waits_with_torch():
    code = "import sys, sg; assert 'torch' not in sys.modules; sg.data.from_datasets, sg.models.GPT"
    subprocess.run([sys.executable, "-c", code], check=True)

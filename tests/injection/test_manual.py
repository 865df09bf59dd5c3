import re
from pathlib import Path

import pytest

MANUAL = Path(__file__).parents[2] / "docs" / "own-models.md"


def test_the_manuals_code_runs_and_learns(tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in re.findall(r"```python\n(.*?)```", MANUAL.read_text(encoding="utf-8"), re.DOTALL):
        exec(block, names)
    assert names["accuracy"] > 0.8
    assert names["measures"]["cut/3/cosine"] > 0
    assert names["weight"].grad.tolist() == [0.5, 0.5]

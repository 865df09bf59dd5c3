"""The paper's form of Copy and Repeat Copy."""

import json
from pathlib import Path
from runpy import run_path
from types import SimpleNamespace

import pytest
import torch

from sg.recurrent.curriculum import Level

paper = SimpleNamespace(**run_path(str(Path(__file__).parents[2] / "experiments/copy/paper.py")))


def test_an_episode_asks_for_its_symbols_once_they_are_gone():
    inputs, targets, answering, ends = paper.episodes(Level("repeat_copy", length=2, repeats=3), 2, 5)
    assert answering.tolist() == ([False] * 4 + [True] * 7) * 2
    assert ends[0].nonzero().flatten().tolist() == [10, 21]
    assert not inputs[:, answering].any()
    for start in (0, 11):
        first, second = inputs[:, start + 1, :8], inputs[:, start + 2, :8]
        assert targets[:, start + 4 : start + 10, :8].equal(torch.stack([first, second] * 3, 1))
        assert inputs[0, start : start + 4, 8:].flatten().tolist() == pytest.approx(
            [1, 0, 0, 0, 0, 0, 0, 0.3]
        )
    assert targets[0, :, 8].nonzero().flatten().tolist() == [10, 21]
    assert not inputs[:, 1].equal(inputs[:, 12])


@pytest.mark.parametrize("method", ["bptt", "dni"])
def test_each_method_learns_to_copy_one_symbol(method):
    settings = "--width 24 --batch 32 --lr 0.03 --longest 1 --minutes 1"
    result = paper.train(paper.parser().parse_args(["copy", method, "unused.json", *settings.split()]))
    assert json.loads(json.dumps(result))["end"]["solved_length"] == 1

"""The analysis scripts in experiments/, against plainly computed values."""

import math
import re
import shlex
from pathlib import Path
from runpy import run_path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.linear_model import RidgeClassifier
from sklearn.preprocessing import StandardScaler

from sg.reports.report import build_report
from sg.runs import load_trained
from sg.sweeps.command import sweep

EXPERIMENTS = Path(__file__).parents[2] / "experiments"
linear, representations = (
    SimpleNamespace(**run_path(str(EXPERIMENTS / name / "analyse.py")))
    for name in ("linear_convergence", "representations")
)


def short_sweep(name, folder, overrides):
    file = EXPERIMENTS / name / "short.yaml"
    assert sweep([str(file), "--jobs=1", "device=cpu", f"out_dir={folder}", *shlex.split(overrides)]) == 0
    return folder


def test_the_least_losses_of_a_problem_that_can_be_solved_by_hand():
    # A linear model can give each of the two inputs its share of ones: 1/4 and 2/4.
    x, y = torch.tensor([[1.0]] * 4 + [[2.0]] * 4), torch.tensor([0, 0, 0, 1, 0, 0, 1, 1])
    entropies = -(0.25 * math.log(0.25) + 0.75 * math.log(0.75)), math.log(2)
    assert linear.least_loss(x, y) == pytest.approx(sum(entropies) / 2, abs=1e-12)
    assert linear.least_loss(x, torch.eye(2)[y]) == pytest.approx((3 / 16 + 1 / 4) / 2, abs=1e-12)
    assert linear.least_loss(x, (x[:, 0] > 1.5).long()) == 0


def test_a_linear_model_reaches_the_least_squares_with_a_synthetic_gradient(tmp_path):
    overrides = "variant='Linear SG' seed=0 data.one_hot=true data.dimensions=2 data.noise=0.1"
    linear.main([str(short_sweep("linear_convergence", tmp_path, overrides)), str(tmp_path)])
    data = load_trained(next(tmp_path.glob("trials/*"))).data
    _, residuals, *_ = np.linalg.lstsq(np.c_[data.train.x, np.ones(1000)], data.train.y.numpy(), rcond=None)
    row = re.search(r"\| squared \| 2 \| 0.1 \| (\S+) \| (\S+)", (tmp_path / "results.md").read_text("utf-8"))
    assert float(row[1]) == pytest.approx(residuals.sum() / 2000, abs=1e-4)
    assert abs(float(row[2])) < 1e-6


@pytest.mark.exhaustive
def test_the_measures_of_each_layer(tmp_path):
    overrides = "data=digits model.layers=12 model.width=16 train.steps=10 seed=0,1 'variant=Backprop,One SG'"
    report = build_report([short_sweep("representations", tmp_path, overrides)])
    networks = representations.measure(report)
    runs = {(group.labels["variant"], run.seed): run for group in report.groups for run in group.runs}

    def plainly(*key):
        model, data = load_trained(runs[key].folder.path)
        train, test = (
            model.layer2(model.layer1(split.x)).detach().numpy() for split in (data.train, data.test)
        )
        scaler = StandardScaler().fit(train)
        probe = RidgeClassifier(alpha=1e-4 * len(train)).fit(scaler.transform(train), data.train.y)
        rows = np.concatenate([test[data.test.y == label][:40] for label in range(10)])
        error = 100 * (1 - probe.score(scaler.transform(test), data.test.y))
        return 1 - np.corrcoef(rows), error, np.linalg.norm(model.layer2[0].weight.detach())

    matrix, error, norm = plainly("One SG", 0)
    above = np.triu_indices(len(matrix), 1)
    likeness = np.corrcoef(matrix[above], plainly("Backprop", 1)[0][above])[0, 1]
    ours = networks["One SG"][0]
    np.testing.assert_allclose(ours.matrices[1], matrix, atol=1e-5)
    assert [values[1] for values in ours.measures.values()] == pytest.approx(
        [error, likeness, norm], rel=1e-4
    )

    representations.main([str(tmp_path), str(tmp_path / "out")])
    norms = [plainly("Backprop", seed)[2] for seed in (0, 1)]
    table = (tmp_path / "out/results.md").read_text("utf-8").partition("Weight norm")[2]
    assert f"| 2 | {np.mean(norms):.2f} ±" in table and (tmp_path / "out/figure.png").exists()

"""The quick form of experiments/any_loss: one seed, and the tasks that need no text."""

import pytest

from experiments.any_loss.run import share, trained_score


@pytest.mark.parametrize(
    ("task", "least"),
    [
        ("policy_gradient", 0.85),
        ("contrastive", 0.8),
        pytest.param("segmenter", 0.3, marks=pytest.mark.exhaustive),
        ("denoiser", 0.4),
    ],
)
def test_the_default_closes_the_gap_from_frozen_stages_to_backprop(task, least):
    scores = [trained_score(task, method, 0, "val") for method in ("default", "frozen", "backprop")]
    assert scores[2] < scores[1] and share(*scores) > least

from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from sg.runs import compose
from sg.runs.evaluation import Evaluator

HERE = "tests.runs.test_scores"
LOGITS = torch.randn(12, 6, 5, generator=torch.Generator().manual_seed(0))
LABELS = torch.randint(5, (12, 6), generator=torch.Generator().manual_seed(1))
LABELS[:4], LABELS[4:7, 1:] = -100, -100
COUNTED = LABELS >= 0
NATS = F.cross_entropy(LOGITS[COUNTED], LABELS[COUNTED]).item()
ERROR = 100 * (LOGITS.argmax(-1) != LABELS)[COUNTED].float().mean().item()
default_config = cache(lambda: compose(["device=cpu"]))


def summed(output, y):
    return F.cross_entropy(output.flatten(0, 1), y.flatten(), reduction="sum")


def from_dict(output, y):
    return F.cross_entropy(output.flatten(0, 1), y["tokens"].flatten())


def naive_error(output, y):
    return 100 * (output.argmax(-1) != y).float().mean()


def scores(task, logits=LOGITS, labels=LABELS, wrap=lambda y: y, **settings):
    batches = [(x, wrap(y)) for x, y in zip(logits.split(4), labels.split(4), strict=True)]
    evaluate = Evaluator(replace(default_config(), **settings), SimpleNamespace(task=task, unit="word"))
    engine = SimpleNamespace(predicting=lambda: nullcontext(lambda x: x))
    return evaluate(engine, SimpleNamespace(evaluation_batches=lambda *_, **__: batches), lambda: False)


@pytest.mark.parametrize("loss", [None, f"{HERE}.summed"])
def test_each_counted_token_weighs_the_same(loss):
    expected = {"loss": NATS, "bits_per_word": NATS / 0.6931472, "perplexity": 2.7182818**NATS, "mine": ERROR}
    assert scores("language", loss=loss, metrics={"mine": f"{HERE}.naive_error"}) == pytest.approx(
        expected, 1e-5
    )


def test_labels_in_a_dict_are_counted():
    found = scores("language", wrap=lambda y: {"id": None, "tokens": y}, loss=f"{HERE}.from_dict")
    assert found == pytest.approx({"loss": NATS})


@pytest.mark.parametrize("shape", [(72,), (72, 1)])
def test_an_ignored_label_is_no_error(shape):
    found = scores("classification", LOGITS.flatten(0, 1), LABELS.view(shape))
    assert found == pytest.approx({"loss": NATS, "error": ERROR})


def test_the_losss_own_ignore_index_is_followed():
    loss = {"_target_": "torch.nn.CrossEntropyLoss", "ignore_index": -1}
    found = scores("classification", LOGITS.flatten(0, 1), LABELS.flatten().clamp_min(-1), loss=loss)
    assert found == pytest.approx({"loss": NATS, "error": ERROR})

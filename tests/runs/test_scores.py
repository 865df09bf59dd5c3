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


def in_batches(sizes, *tensors, **settings):
    """The scores of a model that returns its input."""
    evaluate = Evaluator(
        replace(default_config(), **settings), SimpleNamespace(task="regression", unit="word")
    )
    batches = list(zip(*(each.split(sizes) for each in tensors), strict=True))
    engine = SimpleNamespace(predicting=lambda: nullcontext(lambda x: x))
    return evaluate(engine, SimpleNamespace(evaluation_batches=lambda *_, **__: batches), lambda: False)


def f1(output, y):
    said, true = output.argmax(1) == 1, y == 1
    return 2 * (said & true).sum() / (said.sum() + true.sum()).clamp_min(1)


def masked_error(output, y):
    return (output - y)[y > 0].square().mean()


def contrastive(output, y):
    return F.cross_entropy(output @ y.T, torch.arange(len(y)))


def retrieved(similarities, y):
    return (similarities.argmax(1) == torch.arange(len(y))).float().mean()


def explained(output, y):
    return 1 - (output - y).square().mean() / y.var()


def clamped_error(output, y):
    return ((output - y).square() * (y > 0)).sum() / (y > 0).sum().clamp_min(1)


def rescaled_error(output, y):
    return (output.mul_(10) - y.mul_(10)).abs().mean()


@pytest.mark.parametrize("size", [1, 2, 5])
def test_a_metric_that_is_no_mean_is_that_of_the_whole_split(size):
    said, true = torch.tensor([[0, 0, 1, 1, 1, 0, 0, 1], [0, 1, 1, 0, 1, -100, 0, 0]])
    found = in_batches(size, F.one_hot(said).float(), true, metrics={"f1": f"{__name__}.f1"})
    assert found["f1"] == pytest.approx(2 * 2 / (4 + 3))


@pytest.mark.parametrize("function", [masked_error, clamped_error])
def test_a_mask_inside_a_function_weighs_the_batches(function):
    y = torch.tensor(
        [[1.0, 1], [1, 1], [3, 0], [0, 0], [2, 2], [0, 0], *[[0, 0]] * 2 * (function is clamped_error)]
    )
    name = f"{__name__}.{function.__name__}"
    assert in_batches(2, y * 0, y, loss=name, metrics={"own": name}) == pytest.approx({"loss": 3, "own": 3})


@pytest.mark.parametrize("metric", [explained, rescaled_error])
def test_a_metric_may_use_a_variance_or_overwrite_its_arguments(metric):
    output, y = torch.randn(2, 24, 1, generator=torch.Generator().manual_seed(0))
    expected = {"loss": F.mse_loss(output, y).item(), "own": metric(output.clone(), y.clone()).item()}
    assert in_batches(4, output, y, metrics={"own": f"{__name__}.{metric.__name__}"}) == pytest.approx(
        expected
    )


def test_functions_that_compare_a_batchs_samples_stay_with_the_batch():
    y = torch.randn(24, 4, generator=torch.Generator().manual_seed(0))
    found = in_batches(4, y, y, loss=f"{__name__}.contrastive")
    assert found["loss"] == pytest.approx(sum(float(contrastive(each, each)) for each in y.split(4)) / 6)
    assert in_batches(4, torch.eye(4).repeat(6, 1), y, metrics={"hits": f"{__name__}.retrieved"})["hits"] == 1

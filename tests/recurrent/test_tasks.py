"""The curricula, the streams of text and digits, and the named experiments."""

import hashlib
import json
import random
import threading
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice

import pytest
import torch

from sg.data import TensorSplit, digits, penn_treebank, text_stream, text_streams
from sg.data.digit_streams import DigitStreams, as_streams
from sg.recurrent.curriculum import Level
from sg.runs import compose, run

_ = -100
WORDS = {"train": " a cat sat \n on it \n", "valid": " it sat \n", "test": " a cat \n"}


def test_episodes():
    symbols = torch.tensor([[5, 3, 4, 2]])
    inputs, labels = Level("copy", length=3).episode(symbols)
    assert (inputs.tolist(), labels.tolist()) == ([[5, 3, 4, 1, 0, 0, 0]], [[_, _, _, _, 5, 3, 4]])
    inputs, labels = Level("repeat_copy", length=2, repeats=2).episode(symbols)
    assert inputs.tolist() == [[5, 3, 1, 1, 0, 0, 0, 0, 0]]
    assert labels.tolist() == [[_, _, _, _, 5, 3, 5, 3, 1]]


@pytest.mark.parametrize(
    ("task", "solved"), [("copy", [1, 2, 3, 3, 3, 3]), ("repeat_copy", [1, 2, 4, 6, 9, 9])]
)
def test_a_level_is_passed_after_ten_batches_under_the_threshold(task, solved):
    level, seen = Level(task), []
    for _ in range(20):
        level = level.after(0.105, longest=3)  # 0.151 bits
    assert level.solved == 0
    level = Level(task)
    for _ in range(60):
        level = level.after(0.103, longest=3)
        seen.append(level.solved)
    assert seen[8] == 0 and seen[9::10] == solved


def test_a_text_stream_goes_on_between_batches_and_ends_with_the_text(tmp_path):
    (tmp_path / "text.txt").write_text("abcdefghijklmnopqrstuvwxyz")
    split = text_stream(tmp_path / "text.txt", context=5, val_fraction=0, test_fraction=0).train
    batches = list(islice(split.training_batches(2, seed=3), 6))
    x, ends, y = (torch.cat(each, 1) for each in zip(*((*inputs, y) for inputs, y in batches), strict=True))
    assert x[:, 1:].equal((x[:, :-1] + 1) % 25) and y.equal(x + 1) and ends.equal(y == 25)
    assert (x[1, 0] - x[0, 0]) % 25 == 12
    assert next(split.training_batches(2, seed=3, start=4))[1].equal(batches[4][1])


def test_penn_treebank_is_fetched_and_spelt_out(tmp_path, monkeypatch):
    for (part, name), words in zip(text_streams.PENN_TREEBANK_FILES.items(), WORDS.values(), strict=True):
        (tmp_path / name).write_bytes(words.encode())
        monkeypatch.setitem(text_streams.PENN_TREEBANK_MD5S, part, hashlib.md5(words.encode()).hexdigest())
    monkeypatch.setattr("sg.data.files.cache_folder", lambda: tmp_path / "cache")
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        mirror = f"http://127.0.0.1:{server.server_port}"
        data = penn_treebank(tmp_path / "root", context=2, mirror=mirror)
        (tmp_path / "ptb.train.txt").write_bytes(b"\xef\xbb\xbfa  cat sat\r\n\r\non it")
        with pytest.warns(UserWarning, match="does not hold the published"):
            resaved = penn_treebank(tmp_path, context=2, mirror=mirror)
        server.shutdown()
    assert "".join(data.train.vocabulary[token] for token in data.train.tokens) == "a_cat_sat\non_it\n"
    assert data.name == "Penn Treebank" and resaved.fingerprint == data.fingerprint


def test_digit_streams_are_labelled_with_their_counts():
    values = torch.arange(40) % 10
    streams = DigitStreams(TensorSplit(values.float().view(-1, 1, 1), values), period=2)
    for x, y in (next(streams.training_batches(10, seed=0)), *streams.evaluation_batches(4)):
        for shown, labels in zip(x[:, :, 0].tolist(), y.tolist(), strict=True):
            assert labels == [shown[0] % 2 + shown[1] % 2, shown[2] % 2 + shown[3] % 2, shown.count(3)]


def small_streams():
    return as_streams(digits(), 2)


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.setattr("sg.runs.lifecycle.plot_curves", lambda rows, path: None)

    def train(config, steps, name="run"):
        config = replace(config, out_dir=str(tmp_path / name), train=replace(config.train, steps=steps))
        summary = run(replace(config, device="cpu"), progress=False)
        return summary, [
            json.loads(row) for row in (tmp_path / name / "metrics.jsonl").read_text().splitlines()
        ]

    return train


def test_a_curriculum_resumes_exactly_and_reports_its_length(train):
    config = compose(["+experiment=copy_dni", "model.width=16", "optim.lr=0.03", "train.log_every=5"])
    whole, rows = train(config, 60, "whole")
    lengths = [row["solved_length"] for row in rows]
    assert lengths[0] == 0 and whole["solved_length"] == lengths[-1] >= 1
    train(config, 5 * lengths.index(1))
    resumed, resumed_rows = train(config, 60)
    assert resumed["weights_sha256"] == whole["weights_sha256"]
    assert [row["solved_length"] for row in resumed_rows] == lengths


def echoing_text(folder):
    """Each letter comes again as a capital three characters later, which is past the window's edge."""
    letters = random.Random(0).choices("abcd", k=1500)
    (folder / "text.txt").write_text("".join(f"{letter}..{letter.upper()}." for letter in letters))
    return text_stream(folder / "text.txt", context=6)


# The settings, data and steps with which each needs its SG; its score; and the least gain in that score.
EXPERIMENTS = {
    "rows_dni": ("method.window=2 model.width=16 optim.lr=0.02", lambda _: digits(), 60, "test_error", 6),
    "repeat_copy_dni": ("method.window=2 model.width=32 optim.lr=0.02", None, 120, "solved_length", 1),
    "char_dni": ("model.width=16 optim.lr=0.02", echoing_text, 80, "test_perplexity", 0.1),
    "two_networks": (
        "model.width=32 train.batch_size=64",
        lambda _: small_streams(),
        200,
        "test_slow_error",
        15,
    ),
}


@pytest.mark.parametrize("experiment", EXPERIMENTS)
def test_each_experiment_learns(train, monkeypatch, tmp_path, experiment):
    """It must beat the same run with its synthetic gradient scaled to zero."""
    settings, make_data, steps, score, least_gain = EXPERIMENTS[experiment]
    if make_data:
        monkeypatch.setattr("sg.runs.lifecycle.build_data", lambda config: make_data(tmp_path))
    overrides = [f"+experiment={experiment}", "train.log_every=10", *settings.split()]
    summary, rows = train(compose(overrides), steps)
    without, _ = train(compose([*overrides, "method.scale=0"]), steps, "zero")
    gain = summary[score] - without[score] if score == "solved_length" else without[score] - summary[score]
    assert gain >= least_gain, (summary[score], without[score])
    assert any(name.endswith("predictor_loss") for name in rows[-1])

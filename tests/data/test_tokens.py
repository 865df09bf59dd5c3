import tracemalloc
from itertools import islice

import numpy as np
import psutil
import pytest
import torch

from sg.data import tokens
from sg.data.token_split import permuted
from sg.errors import UsageError

VERSE = "Café au lait,\n\nfor two  or three.\n" * 30
IDS = np.random.default_rng(0).integers(300, size=1001)


@pytest.fixture(scope="module")
def tokenizer():
    transformers = pytest.importorskip("transformers")
    from tokenizers import ByteLevelBPETokenizer

    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator([VERSE], vocab_size=270, show_progress=False)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=trained._tokenizer)


def whole(split):
    return next(split.evaluation_batches(len(split)))


@pytest.mark.parametrize("saved", [VERSE, "\ufeff" + VERSE.replace("\n", "\r\n")], ids=["plain", "windows"])
def test_text_becomes_the_ids_of_a_saved_tokeniser(tmp_path, monkeypatch, tokenizer, saved):
    monkeypatch.setattr("sg.data.token_files.PIECE_CHARACTERS", 20)
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    (tmp_path / "verse.txt").write_bytes(saved.encode())
    data = tokens(tmp_path / "verse.txt", str(tmp_path / "tokenizer"), 1, val_fraction=0, test_fraction=0)
    (x, y), ids = whole(data.train), tokenizer.encode(VERSE)
    assert (x.flatten().tolist(), y.flatten().tolist()) == (ids[:-1], ids[1:])
    assert (data.task, data.unit, data.num_outputs) == ("language", "token", 270)
    assert data.tokenizer.decode(ids) == VERSE


def test_a_tokeniser_must_exist_and_fit(tmp_path, tokenizer):
    (tmp_path / "verse.txt").write_bytes(VERSE.encode())
    with pytest.raises(UsageError, match=r"data\.vocab_size.*from 270"):
        tokens(tmp_path / "verse.txt", tokenizer, vocab_size=100)
    with pytest.raises(UsageError, match="save_pretrained"):
        tokens(tmp_path / "verse.txt", str(tmp_path))


@pytest.mark.parametrize(("name", "dtype"), [("a.bin", "uint16"), ("a.BIN", "int64"), ("a.npy", ">u4")])
def test_ids_are_cut_into_parts_and_windows(tmp_path, name, dtype):
    with (tmp_path / name).open("wb") as file:
        np.save(file, IDS.astype(dtype)) if name == "a.npy" else IDS.astype(dtype).tofile(file)
    data = tokens(tmp_path / name, context=8, vocab_size=300, dtype=dtype, val_fraction=0.5, max_held_out=81)
    for split, ids in ((data.train, IDS[:865]), (data.val, IDS[870:951]), (data.test, IDS[951:1000])):
        x, y = whole(split)
        assert (x.flatten().tolist(), y.flatten().tolist()) == (ids[:-1].tolist(), ids[1:].tolist())
    windows = np.lib.stride_tricks.sliding_window_view(IDS[:870], 9).tolist()
    starts = set()
    for x, y in islice(data.train.training_batches(50, seed=0), 12):
        assert x.dtype == y.dtype == torch.int64 and x[:, 1:].equal(y[:, :-1])
        starts |= {windows.index(row) for row in torch.cat([x[:, :1], y], 1).tolist()}
    assert len({start % 8 for start in starts}) > 2


def test_a_file_larger_than_memory_is_never_read_whole(tmp_path):
    size = 8 * psutil.virtual_memory().total
    with (tmp_path / "train.bin").open("wb") as file:
        file.seek(size - 2000)  # sparse, so it takes no room
        IDS[:1000].astype("<u2").tofile(file)
    tracemalloc.start()
    try:
        data = tokens(tmp_path, context=9, vocab_size=300, dtype="uint16", max_held_out=1000)
        x, _ = next(data.train.training_batches(4, seed=0, start=10**9))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        (tmp_path / "train.bin").unlink()
    assert peak < 2**24 and x.shape == (4, 9) and len(data.train) == (size // 2 - 2001) // 9
    assert whole(data.test)[0].flatten().tolist() == IDS[:999].tolist()


@pytest.mark.parametrize("size", [1, 2, 17, 1024, 5003])
def test_the_order_of_windows_is_a_shuffle(size):
    first, second = (permuted(np.arange(size), size, key) for key in "ab")
    assert sorted(first) == list(range(size))
    if size > 1000:
        correlations = np.corrcoef([np.arange(size), first, np.roll(first, 1), second])
        assert np.abs(correlations - np.eye(4)).max() < 0.1


@pytest.mark.parametrize(
    ("name", "contents", "options", "message"),
    [
        ("a.bin", IDS.astype("<u2"), {"dtype": None}, "Set data.dtype"),
        ("a.bin", IDS.astype("<u4"), {}, "wider than data.dtype"),
        ("a.bin", IDS[:1000].astype("<u2"), {"dtype": "uint32"}, "holds the token id"),
        ("a.bin", IDS.astype("<u2"), {"vocab_size": 299}, "token id 299"),
        ("a.bin", IDS.astype("<u2"), {"vocab_size": None}, "data.vocab_size"),
        ("a.bin", IDS.astype("<u2"), {"context": 50}, "has 50 tokens"),
        ("a.bin", IDS.astype("u1"), {}, "truncated"),
        ("a.bin", IDS[:0], {}, "truncated"),
        ("a.npy", IDS, {}, "damaged"),
        ("a.txt", IDS, {}, "Set data.tokenizer"),
        ("a.jsonl", IDS, {}, "not plain text"),
    ],
)
def test_unusable_files_are_refused(tmp_path, name, contents, options, message):
    contents.tofile(tmp_path / name)
    with pytest.raises(UsageError, match=message):
        tokens(tmp_path / name, **{"context": 4, "vocab_size": 300, "dtype": "uint16"} | options)

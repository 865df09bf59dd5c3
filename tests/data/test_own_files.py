import unicodedata
import zipfile
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sg.data import npz, text, tiny_shakespeare
from sg.errors import UsageError

VERSE = "Café au lait,\nfor two.\n" * 20
X, Y = np.arange(24.0).reshape(12, 2), np.arange(12) % 3


def whole(split):
    return next(split.evaluation_batches(len(split)))


def decode(split, tokens):
    return "".join(split.vocabulary[token] for token in tokens.flatten())


@given(content=st.text("ab é\n語😀", min_size=9), context=st.integers(1, 8))
def test_text_windows_spell_the_file_and_targets_are_one_ahead(tmp_path_factory, content, context):
    path = tmp_path_factory.getbasetemp() / "sample.txt"
    path.write_bytes(content.encode())
    split = text(path, context, val_fraction=0, test_fraction=0).train
    x, y = whole(split)
    length = (len(content) - 1) // context * context
    assert (decode(split, x), decode(split, y)) == (content[:length], content[1 : length + 1])
    for x, y in islice(split.training_batches(1, seed=0), 20):
        assert x.dtype == y.dtype == torch.int64 and torch.equal(x[:, 1:], y[:, :-1])
        assert decode(split, x[:, 0]) + decode(split, y) in content


@pytest.mark.parametrize(
    "saved",
    ["\ufeff" + VERSE, VERSE.replace("\n", "\r\n"), unicodedata.normalize("NFD", VERSE)],
    ids=["bom", "crlf", "nfd"],
)
def test_text_is_the_same_however_it_was_saved(tmp_path, saved):
    (tmp_path / "clean").write_bytes(VERSE.encode())
    (tmp_path / "saved").write_bytes(saved.encode())
    assert text(tmp_path / "saved", 4).fingerprint == text(tmp_path / "clean", 4).fingerprint


def test_text_parts_come_from_their_files_or_from_the_end(tmp_path):
    (tmp_path / "ptb.Train.txt").write_text("a" * 90 + "b" * 10)
    (tmp_path / "ptb.valid.txt").write_text("c" * 10)
    data = text(tmp_path, context=3, test_fraction=0.1)
    seen = [set(decode(split, torch.cat(whole(split)))) for split in (data.train, data.val, data.test)]
    assert seen == [{"a"}, {"c"}, {"b"}] and (data.num_outputs, data.unit) == (3, "character")
    (tmp_path / "train.txt").write_text(VERSE)
    with pytest.raises(UsageError, match="Keep one"):
        text(tmp_path)


@pytest.mark.parametrize(
    ("contents", "options", "message"),
    [
        (VERSE.encode("utf-16"), {}, "not UTF-8"),
        (b"", {}, "0 characters"),
        (VERSE.encode(), {"context": 0}, "data.context"),
        (VERSE.encode(), {"val_fraction": 1}, "less than 1"),
    ],
    ids=["utf-16", "empty", "context", "fraction"],
)
def test_unusable_text_is_refused(tmp_path, contents, options, message):
    (tmp_path / "text").write_bytes(contents)
    with pytest.raises(UsageError, match=message):
        text(tmp_path / "text", **options)


def test_tiny_shakespeare_ignores_another_input_txt_and_downloads(tmp_path, data_root, server):
    (tmp_path / "input.txt").write_bytes(VERSE.encode())
    server.files["input.txt"] = (data_root / "tinyshakespeare/input.txt").read_bytes()
    data = tiny_shakespeare(tmp_path, mirror=server.url)
    assert data.num_outputs == 65 and data.fingerprint == tiny_shakespeare(mirror=server.url).fingerprint


def test_a_text_file_that_is_no_part_is_not_dropped(tmp_path):
    for name in ("train.txt", "eval.txt", "README.txt", "prepare.py"):
        (tmp_path / name).write_text(VERSE)
    with pytest.raises(UsageError, match=r"eval\.txt is not named.*data\.ignore"):
        text(tmp_path, context=4)
    assert text(tmp_path, 4, ignore="eval.*").fingerprint == text(tmp_path / "train.txt", 4).fingerprint


def load_arrays(folder, options=None, **arrays):
    np.savez(folder / "data.npz", **arrays)
    return npz(folder / "data.npz", val_size=0, **options or {})


@pytest.mark.parametrize(
    "arrays",
    [
        {"X": X, "Y": Y[:, None]},
        {"x_train": X.astype(np.uint8), "y_train": Y.astype(">i2")},
        {"train_x": np.asfortranarray(X), "train_y": np.array(["ant", "bee", "cat"])[Y]},
    ],
)
def test_arrays_are_the_same_however_they_were_saved(tmp_path, arrays):
    data = load_arrays(tmp_path, **arrays)
    x, y = whole(data.train)
    assert (data.task, data.num_outputs, x.dtype, y.dtype) == (
        "classification",
        3,
        torch.float32,
        torch.int64,
    )
    assert (x.tolist(), y.tolist()) == (X.tolist(), Y.tolist())


def test_float_targets_mean_regression_and_bytes_mean_images(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(12, 5, 6, 3), dtype=np.uint8)
    data = load_arrays(tmp_path, x=images, y=X[:, 0], x_test=images[:2], y_test=X[:2, 1])
    x, y = whole(data.test)
    assert (data.task, data.input_shape, y.tolist()) == ("regression", (3, 5, 6), [[1.0], [3.0]])
    assert torch.equal(x, torch.tensor(images[:2]).permute(0, 3, 1, 2) / 255)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": X, "b": Y}, "It holds: a, b"),
        ({"x": X, "y": Y, "x_tset": X}, "x_test"),
        ({"x": X, "y": Y[1:]}, "one row"),
        ({"x": X, "y": Y - 1}, "from -1"),
        ({"x": X, "y": Y, "X_holdout": X, "labels": Y}, "unknown names: X_holdout, labels"),
        ({"x": X, "y": X.astype(int)}, "one class label"),
        ({"x": np.where(X == 5, np.nan, X), "y": Y}, "row 2"),
        ({"x": X.astype(object), "y": Y}, "Python objects"),
        ({"x": X, "y": Y, "x_val": X[:, :1], "y_val": Y}, "differ in shape"),
    ],
)
def test_unusable_arrays_are_refused(tmp_path, arrays, message):
    with pytest.raises(UsageError, match=message):
        load_arrays(tmp_path, **arrays)


def test_other_arrays_are_left_out_on_request(tmp_path):
    data = load_arrays(tmp_path, {"ignore": ["*_names"]}, x=X, y=Y, class_names=Y, feature_names=Y)
    assert whole(data.train)[1].tolist() == Y.tolist()


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int16, np.uint8])
@pytest.mark.parametrize(
    ("shape", "is_clear"),
    [((3, 5, 6), True), ((1, 6, 6), True), ((13, 8, 8), True), ((3, 5, 3), False), ((7, 5, 6), False)],
)
def test_images_have_their_channels_first_however_they_were_saved(tmp_path, dtype, shape, is_clear):
    images = np.random.default_rng(0).integers(256, size=(12, *shape)).astype(dtype)
    expected = torch.tensor(images).float() / (255 if dtype == np.uint8 else 1)
    for channels, x in (("first", images), ("last", images.transpose(0, 2, 3, 1))):
        assert whole(load_arrays(tmp_path, {"channels": channels}, x=x, y=Y).train)[0].equal(expected)
        if is_clear:
            assert whole(load_arrays(tmp_path, x=x, y=Y).train)[0].equal(expected)
        else:
            with pytest.raises(UsageError, match=r"data\.channels=first"):
                load_arrays(tmp_path, x=x, y=Y)


@pytest.mark.parametrize(
    ("y", "labels"),
    [
        (Y.astype(float), Y),
        (10.0 * Y, 10 * Y),
        (np.eye(3)[Y], Y),
        (np.eye(3, dtype=int)[Y], Y),
        (382_913 - 1000 * np.arange(12), 382_913 - 1000 * np.arange(12)),
        (18 + Y, 18 + Y),
        (np.arange(12), np.arange(12)),
    ],
    ids=["floats", "codes", "one-hot floats", "one-hot", "prices", "ages", "ranks"],
)
def test_targets_that_could_be_classes_or_quantities_need_the_task(tmp_path, y, labels):
    with pytest.raises(UsageError, match=r"data\.task=classification or data\.task=regression"):
        load_arrays(tmp_path, x=X, y=y)
    classes = load_arrays(tmp_path, {"task": "classification"}, x=X, y=y)
    assert (classes.task, classes.num_outputs) == ("classification", labels.max() + 1)
    assert whole(classes.train)[1].tolist() == labels.tolist()
    quantities = load_arrays(tmp_path, {"task": "regression"}, x=X, y=y)
    assert (quantities.task, whole(quantities.train)[1].tolist()) == (
        "regression",
        y.reshape(12, -1).tolist(),
    )


def test_fractions_are_no_classes(tmp_path):
    with pytest.raises(UsageError, match="must be whole numbers"):
        load_arrays(tmp_path, {"task": "classification"}, x=X, y=Y / 2)


def test_an_array_header_that_claims_terabytes_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "huge.npz", "w") as archive, archive.open("x.npy", "w") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f4", "fortran_order": False, "shape": (2**44,)}
        )
    with pytest.raises(UsageError, match="limit is half"):
        npz(tmp_path / "huge.npz")


@given(position=st.integers(0, 10_000), flip=st.integers(1, 255))
def test_a_changed_byte_is_refused_or_harmless(tmp_path_factory, position, flip):
    folder = tmp_path_factory.getbasetemp()
    expected = load_arrays(folder, x=X, y=Y).fingerprint
    contents = bytearray((folder / "data.npz").read_bytes())
    contents[position % len(contents)] ^= flip
    (folder / "data.npz").write_bytes(contents)
    try:
        assert npz(folder / "data.npz", val_size=0).fingerprint == expected
    except UsageError as error:
        assert "data.npz" in str(error)

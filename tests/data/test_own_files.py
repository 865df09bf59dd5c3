import unicodedata
import zipfile
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from sg.data import image_folder, npz, text, tiny_shakespeare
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


def load_arrays(folder, **arrays):
    np.savez(folder / "data.npz", **arrays)
    return npz(folder / "data.npz", val_size=0)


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
        ({"x": X, "y": np.eye(3, dtype=int)[Y]}, "one class label"),
        ({"x": np.where(X == 5, np.nan, X), "y": Y}, "row 2"),
        ({"x": X.astype(object), "y": Y}, "Python objects"),
        ({"x": X, "y": Y, "x_val": X[:, :1], "y_val": Y}, "differ in shape"),
    ],
)
def test_unusable_arrays_are_refused(tmp_path, arrays, message):
    with pytest.raises(UsageError, match=message):
        load_arrays(tmp_path, **arrays)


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


def save(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


def test_image_folders_give_the_same_batches_preloaded_or_streamed(tmp_path, monkeypatch):
    for index in range(10):
        save(tmp_path / f"Train/{'ab'[index % 2]}/{index}.PNG", Image.new("L", (5 + index, 6), index))
    save(tmp_path / "test/b/deep.png", Image.fromarray(np.full((4, 4), 51 * 257, np.uint16)))
    (tmp_path / "Train/a/._0.png").write_bytes(b"left by macOS")
    preloaded = image_folder(tmp_path, size=4)
    monkeypatch.setattr("sg.data.images.MAX_PRELOADED_BYTES", 0)
    streamed = image_folder(tmp_path, size=4)
    assert type(streamed.train) is not type(preloaded.train)
    first, second = (
        list(islice(data.train.training_batches(4, seed=0), 5)) for data in (preloaded, streamed)
    )
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert all(torch.equal((255 * x[:, 0, 0, 0]).round().long() % 2, y) for x, y in first)
    torch.testing.assert_close(whole(streamed.test), (torch.full((1, 3, 4, 4), 0.2), torch.tensor([1])))


def test_a_class_may_be_called_train_and_a_broken_image_is_named(tmp_path):
    for name in ("car", "train"):
        save(tmp_path / name / "0.png", Image.new("RGB", (4, 4)))
    assert image_folder(tmp_path).num_outputs == 2
    (tmp_path / "car/broken.jpg").write_bytes(b"no image")
    with pytest.raises(UsageError, match=r"broken\.jpg"):
        image_folder(tmp_path)

import struct
import zlib
from itertools import islice

import numpy as np
import pytest
import torch
from PIL import Image

from sg.data import image_folder
from sg.errors import UsageError

INK = np.eye(4, dtype=np.uint8)


def whole(split):
    return next(split.evaluation_batches(len(split)))


def save(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


def test_image_folders_give_the_same_batches_preloaded_or_streamed(tmp_path, monkeypatch):
    for index in range(10):
        save(tmp_path / f"Train/{'ab'[index % 2]}/{index}.PNG", Image.new("L", (5 + index, 6), index))
    save(tmp_path / "test/b/deep.png", Image.fromarray(np.full((4, 4), 51 * 257, np.uint16)))
    (tmp_path / "Train/a/._0.png").write_bytes(b"left by macOS")
    preloaded = image_folder(tmp_path, size=4, bit_depth=16)
    monkeypatch.setattr("sg.data.images.MAX_PRELOADED_BYTES", 0)
    streamed = image_folder(tmp_path, size=4, bit_depth=16)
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


@pytest.fixture(params=["preloaded", "streamed"])
def read(request, tmp_path, monkeypatch):
    """The first channel of two images, each a class of its own."""
    if request.param == "streamed":
        monkeypatch.setattr("sg.data.images.MAX_PRELOADED_BYTES", 0)

    def read(first, second, suffix=".png", **options):
        save(tmp_path / f"a/0{suffix}", first), save(tmp_path / f"b/0{suffix}", second)
        return (255 * whole(image_folder(tmp_path, size=4, **options).train)[0][:, 0]).round().numpy()

    return read


def drawing(mode, ink):
    if mode == "P":
        image = Image.frombytes("P", (4, 4), INK.tobytes())
        image.putpalette([ink] * 6)
        image.info["transparency"] = 0
        return image
    return Image.fromarray(np.dstack([np.full_like(INK, ink), 255 * INK])).convert(mode)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_drawings_on_a_transparent_background_stay_visible(read, mode):
    black, white = drawing(mode, 0), drawing(mode, 255)
    assert (read(black, black) == 255 * (1 - INK)).all()
    with pytest.raises(UsageError, match=r"b.0\.png.*data\.background"):
        read(black, white)
    assert (read(black, white, background="gray") == [128 * (1 - INK), 128 + 127 * INK]).all()


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("bits", [8, 10, 12, 16])
def test_16_bit_images_share_the_scale_of_the_bits_in_use(read, bits, suffix):
    bright, dim = (Image.fromarray(INK.astype(np.uint16) * level << bits - 8) for level in (200, 50))
    assert (read(dim, bright, suffix) == [50 * INK, 200 * INK]).all()


def test_a_hot_pixel_does_not_blacken_other_images(read):
    hot, dim = (Image.fromarray(INK.astype(np.uint16) * level) for level in (65535, 100))
    with pytest.raises(UsageError, match=r"data\.bit_depth"):
        read(hot, dim)
    assert (read(hot, dim, bit_depth=8) == [255 * INK, 100 * INK]).all()


def colour_png(level):
    """One pixel with 16 bits a channel, which Pillow cannot write."""
    chunks = [
        b"IHDR" + struct.pack(">2I5B", 1, 1, 16, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(struct.pack(">B3H", 0, level, level, level)),
        b"IEND",
    ]
    framed = (
        struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def test_16_bit_colour_is_read_unless_it_is_dim(tmp_path):
    fill(tmp_path, "a/0.png", "b/0.png")
    (tmp_path / "a/0.png").write_bytes(colour_png(204 * 257))
    torch.testing.assert_close(whole(image_folder(tmp_path, size=1).train)[0][0], torch.full((3, 1, 1), 0.8))
    (tmp_path / "a/0.png").write_bytes(colour_png(200))
    with pytest.raises(UsageError, match="only the upper 8"):
        image_folder(tmp_path)


def fill(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4)).save(folder / name, "PNG")


SPLITS = [f"{part}/{name}/0.png" for part in ("train", "test") for name in "abc"]


@pytest.mark.parametrize("strays", [["train/folder.jpg", "test/folder.jpg"], ["test/preview.png"]])
def test_stray_images_leave_the_splits_as_they_are(tmp_path, caplog, strays):
    fill(tmp_path, *SPLITS, *strays, "train/a/Thumbs.db", "train/a/0.json", "notes/about.txt")
    data = image_folder(tmp_path)
    assert whole(data.train)[1].tolist() == whole(data.test)[1].tolist() == [0, 1, 2]
    assert str(tmp_path / strays[0]) in caplog.text


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("train/a/IMG_1.HEIC", "*.heic"),
        ("test/b/scans/no_suffix", "no_*"),
        ("holdout/a/0.png", "holdout"),
        ("val/unlabelled.png", "val"),
    ],
)
def test_what_cannot_be_used_is_left_out_only_on_request(tmp_path, name, pattern):
    fill(tmp_path, *SPLITS, name)
    with pytest.raises(UsageError, match=r"data\.ignore"):
        image_folder(tmp_path)
    data = image_folder(tmp_path, ignore=[pattern])
    assert (len(data.train), data.val, len(data.test)) == (3, None, 3)


def test_splits_without_class_folders_do_not_become_the_classes(tmp_path):
    fill(tmp_path, "train/cat.0.png", "test/0.png")
    with pytest.raises(UsageError, match="train/CLASS/"):
        image_folder(tmp_path)

import hashlib
import io
import os
import pickle
import tarfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from sg.data import cifar10, cifar10_jpeg
from sg.data.cifar import BATCHES
from sg.data.cifar_formats import parse_batch
from sg.errors import UsageError

pytestmark = pytest.mark.filterwarnings("ignore:.*published CIFAR-10")

PIXELS = np.random.default_rng(0).integers(256, size=(2, 3072), dtype=np.uint8)
BINARY = b"\x03" + PIXELS[0].tobytes() + b"\x09" + PIXELS[1].tobytes()
PICKLED = pickle.dumps({b"data": np.asfortranarray(PIXELS), b"labels": [3, 9]}, protocol=2)
RELEASES = {
    "binary": {f"cifar-10-batches-bin/{name}.bin": BINARY for name in BATCHES},
    "python": {f"cifar-10-batches-py/{name}": PICKLED for name in BATCHES},
}


def tar(files, compression="gz"):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=f"w:{compression}") as archive:
        for name, contents in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(contents)
            archive.addfile(member, io.BytesIO(contents))
    return buffer.getvalue()


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("form", RELEASES)
def test_every_release_gives_the_pixels(tmp_path, server, form, packed):
    files = {f"cifar10/cifar-10-{form}.tar.gz": tar(RELEASES[form])} if packed else RELEASES[form]
    for name, contents in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(contents)
    data = cifar10(tmp_path, val_size=2, mirror=server.url)
    x, y = next(data.test.evaluation_batches(2))
    assert torch.equal(x, torch.tensor(PIXELS).view(2, 3, 32, 32) / 255) and y.tolist() == [3, 9]
    assert len(data.train) == 8 and data.name.startswith("Non-standard")


def test_a_pickle_as_python_2_wrote_it():
    array = (
        b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
        b"(K\x01K\x02M\x00\x0c\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R"
        b"(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89T\x00\x18\x00\x00"
        + PIXELS.tobytes()
        + b"tb"
    )
    x, y = parse_batch("test_batch", b"\x80\x02}(U\x04data" + array + b"U\x06labels](K\x03K\x09eu.")
    assert x.flatten(1).tolist() == PIXELS.tolist() and y.tolist() == [3, 9]


def test_a_pickle_cannot_run_code(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(UsageError, match="mkdir"):
        parse_batch("test_batch", pickle.dumps({b"data": MakesFolder()}))
    assert not (tmp_path / "made").exists()


@given(cut=st.integers(1, 3072))
def test_truncated_batches_are_refused(cut):
    for name, contents in (("test_batch", PICKLED), ("test_batch.bin", BINARY)):
        with pytest.raises(UsageError, match="truncated"):
            parse_batch(name, contents[:-cut])


def test_the_download_is_checked_and_so_is_the_archive(tmp_path, server, monkeypatch):
    archive = server.files["cifar-10-binary.tar.gz"] = tar(RELEASES["binary"])
    with pytest.raises(UsageError, match="checksum"):
        cifar10(tmp_path, val_size=0, mirror=server.url)
    monkeypatch.setattr("sg.data.cifar.BINARY_MD5", hashlib.md5(archive).hexdigest())
    assert len(cifar10(tmp_path, val_size=0, mirror=server.url).train) == 10
    for damaged in (archive[:2000], archive[:-8] + bytes(8)):
        (tmp_path / "cifar10/cifar-10-binary.tar.gz").write_bytes(damaged)
        with pytest.raises(UsageError, match="damaged"):
            cifar10(tmp_path, val_size=0, mirror=server.url)


def test_the_jpeg_copy_is_decoded_once_and_a_damaged_cache_is_rebuilt(tmp_path, cache, monkeypatch):
    red = io.BytesIO()
    Image.new("RGB", (32, 32), "red").save(red, "JPEG")
    names = ["train/00001_4.jpg", "train/00000_6.jpg", "test/00000_3.jpg"]
    (tmp_path / "cifar10-jpeg.tar.xz").write_bytes(tar(dict.fromkeys(names, red.getvalue()), "xz"))
    data = cifar10_jpeg(tmp_path, val_size=0)
    x, y = next(data.train.evaluation_batches(2))
    assert data.name == "CIFAR-10 (JPEG copy)" and y.tolist() == [6, 4]
    assert x.mean((0, 2, 3)).tolist() == pytest.approx([1, 0, 0], abs=0.01)
    next(cache.rglob("*.npz")).write_bytes(b"damaged")
    assert cifar10_jpeg(tmp_path, val_size=0).fingerprint == data.fingerprint
    monkeypatch.delattr("sg.data.cifar_jpeg._decode")
    assert cifar10_jpeg(tmp_path, val_size=0).fingerprint == data.fingerprint

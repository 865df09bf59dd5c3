import gzip
import hashlib
import struct
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from sg.data import fashion_mnist, mnist, mnist_family
from sg.data.idx import read_idx
from sg.errors import UsageError


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + array.tobytes()


def release(seed):
    draw = np.random.default_rng(seed).integers
    shapes = [(256, (12, 28, 28)), (10, 12), (256, (6, 28, 28)), (10, 6)]
    contents = (idx(draw(high, size=shape, dtype=np.uint8)) for high, shape in shapes)
    return dict(zip(mnist_family.FILE_NAMES, contents, strict=True))


def gzipped(files):
    return {f"{name}.gz": gzip.compress(contents) for name, contents in files.items()}


def write(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, contents in files.items():
        (folder / name).write_bytes(contents)


DIGITS, CLOTHES = release(0), release(1)


@pytest.fixture
def load(monkeypatch, server):
    """Load small stand-ins, whose checksums replace the published ones."""
    for name, files in (("MNIST", DIGITS), ("FASHION_MNIST", CLOTHES)):
        md5s = tuple(hashlib.md5(contents).hexdigest() for contents in files.values())
        small = replace(getattr(mnist_family, name), unpacked_md5s=md5s, system_folders=())
        monkeypatch.setattr(mnist_family, name, small)
    return lambda root, which=mnist, **options: which(root, val_size=2, mirror=server.url, **options)


@given(array=arrays(np.uint8, array_shapes(max_dims=3)), packed=st.booleans(), cut=st.integers(1, 50))
def test_idx_files_round_trip_and_truncations_are_refused(tmp_path_factory, array, packed, cut):
    path = tmp_path_factory.getbasetemp() / ("array.gz" if packed else "array")
    contents = gzip.compress(idx(array)) if packed else idx(array)
    path.write_bytes(contents)
    assert read_idx(path, array.ndim)[0].tolist() == array.tolist()
    path.write_bytes(contents[:-cut])
    with pytest.raises(UsageError, match="truncated"):
        read_idx(path, array.ndim)


def test_a_header_that_claims_terabytes_is_refused(tmp_path):
    (tmp_path / "huge").write_bytes(bytes([0, 0, 8, 3]) + struct.pack(">3I", 2**32 - 1, 28, 28))
    with pytest.raises(UsageError, match="limit is 1 GiB"):
        read_idx(tmp_path / "huge", 3)


@pytest.mark.parametrize("pack", [dict, gzipped])
@pytest.mark.parametrize("folder", [".", "mnist", "MNIST/raw"])
def test_every_layout_gives_the_pixels(tmp_path, monkeypatch, load, folder, pack):
    write(tmp_path / folder, pack(DIGITS))
    monkeypatch.setenv("SG_DATA_ROOT", str(tmp_path))
    data = load(None)
    x, y = next(data.test.evaluation_batches(6))
    assert (data.name, data.input_shape, len(data.train), len(data.val)) == ("MNIST", (1, 28, 28), 10, 2)
    assert bytes((x * 255).round().byte().flatten().tolist()) == DIGITS["t10k-images-idx3-ubyte"][16:]
    assert bytes(y.tolist()) == DIGITS["t10k-labels-idx1-ubyte"][8:]


def test_the_two_sets_are_never_mistaken_for_each_other(tmp_path, load):
    write(tmp_path, CLOTHES)
    with pytest.raises(UsageError, match="Fashion-MNIST, not MNIST"):
        load(tmp_path)
    write(tmp_path / "mnist", DIGITS)
    assert load(tmp_path).fingerprint != load(tmp_path, fashion_mnist).fingerprint
    write(tmp_path / "mnist", release(2))
    with pytest.warns(UserWarning, match="not hold the published MNIST"):
        assert load(tmp_path).name.startswith("Non-standard")


@pytest.mark.parametrize("read_only", [False, True])
def test_missing_files_are_downloaded_once(tmp_path, cache, server, load, read_only):
    server.files = gzipped(DIGITS)
    tmp_path.chmod(0o555 if read_only else 0o755)
    assert load(tmp_path).fingerprint == load(tmp_path).fingerprint
    assert server.requests == 4
    assert {path.name for path in ((cache if read_only else tmp_path) / "mnist").iterdir()} == set(
        server.files
    )


@pytest.mark.parametrize(
    ("files", "fault", "message"),
    [
        (CLOTHES, None, "checksum"),
        ({}, None, "404"),
        (DIGITS, "truncate", "truncated"),
        (DIGITS, "stall", "timed out"),
        (DIGITS, "huge", "limit of 256 MiB"),
    ],
)
def test_a_failed_download_says_why_and_leaves_no_file(tmp_path, server, load, files, fault, message):
    server.files, server.fault = gzipped(files), fault
    with pytest.raises(UsageError, match=message):
        load(tmp_path, timeout=0.1 if fault == "stall" else 10)
    assert not list((tmp_path / "mnist").iterdir())


def test_an_unreachable_mirror_is_a_clear_error(tmp_path, server, load):
    server.shutdown()
    server.server_close()
    with pytest.raises(UsageError, match="Check the network"):
        load(tmp_path)


def test_the_real_mnist(data_root, server):
    data = mnist(data_root, mirror=server.url)
    assert (data.name, len(data.train), len(data.val), len(data.test)) == ("MNIST", 55_000, 5000, 10_000)
    assert next(data.test.evaluation_batches(5))[1].tolist() == [7, 2, 1, 0, 4]

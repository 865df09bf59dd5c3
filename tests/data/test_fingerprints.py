"""A fingerprint notices changed labels, and the runs of 0.1.0 keep their data."""

import numpy as np
import pytest
import torch
from hydra.utils import get_object
from PIL import Image
from torch.utils.data import IterableDataset

from sg.data import from_datasets, image_folder, npz, text, tokens
from sg.errors import UsageError
from sg.runs.migrations import built_in, with_defaults_of
from sg.runs.resume import require_same_data

SIZE = 600
PLACES = np.arange(SIZE)
LABELS = PLACES % 3


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


def samples(labels):
    return [(torch.ones(2), int(label)) for label in labels]


def arrays(folder, labels):
    np.savez(folder / "a.npz", x=np.ones((SIZE, 2)), y=labels)
    return npz(folder / "a.npz")


def images(folder, labels):
    for index, label in enumerate(labels):
        (folder / str(label)).mkdir(exist_ok=True)
        Image.new("L", (1, 1), index % 256).save(folder / f"{label}/{index}.bmp")
    return image_folder(folder, size=1)


def characters(folder, labels):
    (folder / "a.txt").write_text("".join(map(str, labels)))
    return text(folder / "a.txt", context=4)


def ids(folder, labels):
    np.save(folder / "a.npy", labels)
    return tokens(folder / "a.npy", context=4, vocab_size=3)


KINDS = {
    "map": lambda _, labels: from_datasets(samples(labels), num_outputs=3, val_size=0),
    "test": lambda _, labels: from_datasets(samples([0]), test=samples(labels), num_outputs=3),
    "iterable": lambda _, labels: from_datasets(Stream(samples(labels)), num_outputs=3),
    "arrays": arrays,
    "streamed images": images,
    "characters": characters,
    "ids": ids,
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_changed_tenth_of_the_labels_is_noticed(tmp_path_factory, monkeypatch, kind):
    monkeypatch.setattr("sg.data.images.MAX_PRELOADED_BYTES", 0)
    monkeypatch.setattr("sg.data.token_split.HASHED_WHOLE", 0)
    monkeypatch.setattr("sg.data.token_split.HASHED_BLOCK", 1)

    def fingerprint(changed):
        return KINDS[kind](tmp_path_factory.mktemp("data"), (LABELS + changed) % 3).fingerprint

    record = {"data_fingerprint": fingerprint(0)}
    require_same_data(fingerprint(0), record, "run")
    for changed in ((PLACES > 0) & (PLACES <= 60), PLACES >= 540, PLACES % 10 == 9):
        with pytest.raises(UsageError, match="other data"):
            require_same_data(fingerprint(changed), record, "run")


class Noisy:
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return torch.randint(9, (2,)).float(), index % 3


def write_files(folder):
    x = np.arange(12 * 5 * 6 * 3, dtype=np.float32).reshape(12, 5, 6, 3)
    np.savez(folder / "a.npz", x=x, y=LABELS[:12].astype(float), names=LABELS)
    ink = np.eye(4, dtype=np.uint8)
    for name in "ab":
        (folder / "images" / name).mkdir(parents=True)
        Image.fromarray(np.dstack([ink, 255 * ink])).save(folder / "images" / name / "clear.png")
        Image.fromarray(ink.astype(np.uint16) * 999).save(folder / "images" / name / "dim.png")
        (folder / "images" / name / "photo.heic").touch()
    for name in ("train", "eval"):
        (folder / f"{name}.txt").write_text("abc" * 100)


@pytest.mark.parametrize(
    ("file", "settings", "recorded"),
    [
        ("npz", {"path": "a.npz"}, "c0b79eddc2d8d050"),
        ("image_folder", {"path": "images", "size": 4}, "686a1e228dfbe885"),
        ("text", {"path": ".", "context": 4}, "81624557fde06061"),
        ("dataset", {"train": Noisy(), "num_outputs": 3}, "05b7879e49fef30b"),
    ],
)
def test_a_run_of_the_first_release_keeps_its_reading(tmp_path, monkeypatch, file, settings, recorded):
    """`recorded` is the fingerprint that 0.1.0 gives."""
    monkeypatch.chdir(tmp_path)
    write_files(tmp_path)
    node = with_defaults_of(0, f"data/{file}", built_in(f"data/{file}")) | settings
    data = get_object(node.pop("_target_"))(**node)
    require_same_data(data.fingerprint, {"data_fingerprint": recorded}, tmp_path)

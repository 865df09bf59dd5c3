from itertools import islice, product

import numpy as np
import pytest
import torch

from sg.data import digits, hyperplane
from sg.data.augmentation import with_transforms
from sg.data.in_memory import from_tensors
from sg.errors import UsageError
from sg.runs import compose, run


@pytest.fixture
def plain():
    x = torch.rand(60, 3, 5, 6) * torch.tensor([1, 0.5, 0.1]).view(3, 1, 1)
    y = torch.arange(60)
    return from_tensors("noise", (x[:50], y[:50]), test=(x[50:], y[50:]), val_size=10, num_outputs=60)


def take(data, count, seed=0, **options):
    return list(islice(data.train.training_batches(20, seed=seed, **options), count))


def variants(image):
    padded = np.pad(image.numpy(), [(0, 0), (1, 1), (1, 1)])
    for top, left, direction in product(range(3), range(3), (1, -1)):
        yield padded[:, top : top + 5, left : left + 6][:, :, ::direction]


def test_each_training_image_gets_one_of_all_its_crops_and_flips(plain):
    chosen = []
    for (x, y), (sources, labels) in zip(
        take(with_transforms(plain, 1, True, False), 18), take(plain, 18), strict=True
    ):
        assert y.equal(labels) and x.is_contiguous()
        for image, source in zip(x, sources, strict=True):
            (index,) = [i for i, variant in enumerate(variants(source)) if np.array_equal(variant, image)]
            chosen.append(index)
    counts = np.bincount(chosen, minlength=18)
    assert counts.min() >= 8 and counts.max() <= 35  # 20 are expected
    assert len(set(chosen[:20])) > 5 and chosen[:20] != chosen[20:40]


def test_a_batch_depends_on_the_seed_and_the_step_alone(plain):
    data, state = with_transforms(plain, 2, True, True), torch.get_rng_state()
    whole = take(data, 7)
    assert torch.get_rng_state().equal(state)
    torch.manual_seed(1)
    torch.testing.assert_close(take(data, 4, start=3), whole[3:], rtol=0, atol=0)


def test_evaluation_is_only_normalised_and_by_the_training_images(plain):
    data = with_transforms(plain, 2, True, True)
    pixels = plain.train.x.numpy()
    mean, std = (measure(pixels, axis=(0, 2, 3), keepdims=True) for measure in (np.mean, np.std))
    for part in ("train", "val", "test", "val"):
        x, _ = next(getattr(data, part).evaluation_batches(99))
        np.testing.assert_allclose(x, (getattr(plain, part).x.numpy() - mean) / std, atol=1e-5)
    ((x, _),), ((cropped, _),) = take(data, 1), take(with_transforms(plain, 2, True, False), 1)
    np.testing.assert_allclose(x, (cropped.numpy() - mean) / std, atol=1e-5)
    assert data.fingerprint != plain.fingerprint


def test_statistics_of_a_large_sorted_set_come_from_all_over(monkeypatch):
    monkeypatch.setattr("sg.data.augmentation.STATISTICS_IMAGES", 512)
    x = torch.stack([torch.linspace(0, 1, 5000), torch.ones(5000)], dim=1).view(-1, 2, 1, 1)
    data = from_tensors("ramp", (x, torch.zeros(5000)), val_size=0, num_outputs=1)
    train = with_transforms(data, 0, False, True).train
    assert train.mean.flatten().tolist() == pytest.approx([0.5, 1], abs=0.04)
    assert train.std.flatten().tolist() == pytest.approx([12**-0.5, 1], abs=0.04)


@pytest.mark.gpu
def test_cuda_batches_equal_cpu_batches(plain):
    data = with_transforms(plain, 2, True, True)
    batches = take(data, 3, device="cuda")
    assert batches[0][0].is_cuda
    torch.testing.assert_close(batches, take(data, 3), check_device=False)


def test_unusable_settings_are_refused():
    with pytest.raises(UsageError, match=r"data\.crop is the padding.*from 0 to 4"):
        digits(crop=8)
    with pytest.raises(UsageError, match=r"data\.flip must be true or false"):
        digits(flip=0.5)
    with pytest.raises(UsageError, match="need images"):
        with_transforms(hyperplane(), 0, True, False)


def test_a_run_is_the_same_resumed_and_on_threads(tmp_path):
    def weights(name, *overrides):
        words = "device=cpu executor=serial train.kernels=default model.width=8 train.batch_size=8"
        words += " train.steps=6 lr_schedule.horizon=6 data.crop=1 data.flip=true data.normalize=true"
        config = compose([*words.split(), f"out_dir='{tmp_path / name}'", *overrides])
        return run(config, progress=False, plot=False)["weights_sha256"]

    weights("resumed", "train.steps=3")
    assert weights("resumed") == weights("threads", "executor=threads") != weights("other", "data.crop=0")

"""The promises of Split, for every kind of split."""

import multiprocessing
import random
import threading
import time
from itertools import islice

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from torch.utils.data import Dataset, IterableDataset, TensorDataset

from sg.data import TensorSplit, digits, from_datasets
from sg.data.characters import TextSplit
from sg.data.token_split import TokenSplit
from sg.errors import UsageError
from sg.randomness import GENERATOR_LOCK

SIZE = 22


def augmented(index):
    return torch.tensor([index, torch.rand(()), random.random(), np.random.rand()]), index


class Mapped(Dataset):
    def __init__(self, sample=augmented):
        self.sample = sample

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return self.sample(index)


class Iterated(IterableDataset):
    def __iter__(self):
        return map(augmented, range(SIZE))


def streamed(dataset, **options):
    return from_datasets(dataset, num_outputs=SIZE, val_size=0, **options).train


SPLITS = {
    "tensors": lambda: TensorSplit(torch.arange(SIZE).float()[:, None], torch.arange(SIZE)),
    "text": lambda: TextSplit(torch.arange(SIZE + 1, dtype=torch.int32), 1, ""),
    "tokens": lambda: TokenSplit(np.arange(SIZE + 1), 1, SIZE + 1, None),
    "map": lambda: streamed(Mapped()),
    "iterable": lambda: streamed(Iterated()),
}


@pytest.fixture(params=SPLITS)
def split(request):
    return SPLITS[request.param]()


def take(split, count, seed=0, **options):
    batches = split.training_batches(4, seed=seed, **options)
    return [(x.tolist(), y.tolist()) for x, y in islice(batches, count)]


def test_a_batch_depends_on_the_seed_and_the_step_alone(split):
    whole = take(split, 13)
    for start in (3, 5, 11):
        torch.manual_seed(start), random.seed(start), np.random.seed(start)
        assert take(split, 13 - start, start=start) == whole[start:]
    assert take(split, 13, seed=1) != whole


def test_epochs_are_reshuffled_and_repeat_no_sample(split):
    ids = [row[0] for x, _ in take(split, 10) for row in x]
    assert len(set(ids[:20])) == len(set(ids[20:])) == 20
    assert ids[:20] != ids[20:]


def test_a_distant_start_is_immediate(split):
    assert take(split, 1, start=10**12 + 1) == take(split, 2, start=10**12)[1:]


def test_global_generators_are_left_alone(split):
    def states():
        return torch.get_rng_state().tolist(), random.getstate(), repr(np.random.get_state())

    before = states()
    take(split, 6), list(split.evaluation_batches(5))
    assert states() == before


def test_evaluation_gives_copies_of_every_sample_in_order(split):
    for _ in range(2):
        xs = [x for x, _ in split.evaluation_batches(5)]
        assert torch.cat(xs)[:, 0].tolist() == list(range(SIZE))
        xs[0].zero_()


def test_an_oversized_batch_is_refused_at_the_call(split):
    with pytest.raises(UsageError, match=f"limit is {SIZE}"):
        split.training_batches(SIZE + 1, seed=0)


@pytest.mark.gpu
def test_cuda_batches_equal_cpu_batches(split):
    assert next(split.training_batches(4, seed=0, device="cuda"))[0].is_cuda
    assert take(split, 8, device="cuda") == take(split, 8)


@pytest.mark.parametrize("dataset", [Mapped(), Iterated()])
def test_augmentations_are_fresh_and_independent_of_the_workers(dataset):
    alone = take(streamed(dataset), 11)
    assert take(streamed(dataset, num_workers=2), 8, start=3) == alone[3:]
    noise = [value for x, _ in alone for row in x for value in row[1:]]
    assert len(set(noise)) == len(noise)


def test_workers_start_while_another_thread_draws_random_numbers():
    split, holding = streamed(Mapped(), num_workers=1, timeout=5), threading.Event()

    def hold():
        with GENERATOR_LOCK:
            holding.set()
            time.sleep(0.2)

    threading.Thread(target=hold).start()
    holding.wait()
    assert take(split, 1) == take(streamed(Mapped()), 1)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(("raised", "seen"), [(OSError, OSError), (StopIteration, RuntimeError)])
def test_a_failing_dataset_raises(workers, raised, seen):
    def sample(index):
        if index == 7:
            raise raised
        return augmented(index)

    dataset = Mapped()
    split = streamed(dataset, num_workers=workers)
    dataset.sample = sample
    before = set(multiprocessing.active_children())
    with pytest.raises(seen):
        list(split.evaluation_batches(4))
    assert set(multiprocessing.active_children()) <= before


def test_a_stuck_worker_times_out():
    def sample(index):
        time.sleep(0.5 * (index == 1))
        return augmented(index)

    with pytest.raises(RuntimeError, match="timed out"):
        list(streamed(Mapped(sample), num_workers=1, timeout=0.1).evaluation_batches(4))


def test_iterables_that_never_end_or_never_restart_are_refused(monkeypatch):
    class Once(IterableDataset):
        def __init__(self, samples):
            self.samples = samples

        def __iter__(self):
            return self.samples

    with pytest.raises(UsageError, match="must start again"):
        streamed(Once(iter(Iterated())))
    monkeypatch.setattr("sg.data.datasets.COUNTING_SECONDS", 0.01)
    with pytest.raises(UsageError, match="__len__"):
        streamed(Once(iter(lambda: (0.0, 0), None)))


def test_nested_inputs_keep_their_form_and_floats_mean_regression():
    data = from_datasets(Mapped(lambda i: ((np.ones(3), {"index": i}), i / 2)))
    assert (data.task, data.input_shape, data.num_outputs) == ("regression", (3,), 1)
    x, y = next(data.train.training_batches(4, seed=0))
    assert x[0].dtype == y.dtype == torch.float32 and isinstance(x, tuple)
    assert torch.equal(y[:, 0] * 2, x[1]["index"].float())


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        (Mapped(), {}, "Set data.num_outputs"),
        (Mapped(), {"collate_fn": "no_such_module.pad"}, "data.collate_fn: cannot import"),
        (Mapped(), {"collate_fn": "math.pi"}, "must be a function"),
        (Mapped(), {"val_size": 3}, "data.val_from"),
        (Mapped(), {"val_from": [augmented(0)]}, "same order"),
        (Mapped(), {"val_from": [augmented(0)] * SIZE}, "same order"),
        (Mapped(), {"val_from": Mapped(), "val": Mapped()}, "no data.val"),
        (Mapped(), {"num_outputs": 5}, "allows 0 to 4"),
        (Mapped(), {"val_size": SIZE}, "from 0 to 21"),
        (Mapped(lambda i: torch.ones(3)), {}, "pair"),
        (Mapped(lambda i: (torch.ones(i), 0)), {}, "collate_fn"),
        (Iterated(), {"val_size": 3}, "data.val instead"),
        ({"path": "x"}, {}, "_target_"),
        ([], {}, "no samples"),
    ],
)
def test_unusable_datasets_are_refused(dataset, options, message):
    with pytest.raises(UsageError, match=message):
        from_datasets(dataset, **options)


def test_streamed_validation_is_disjoint_and_the_fingerprint_follows_the_contents():
    def load(scale):
        return from_datasets(TensorDataset(scale * torch.rand(40, 2), torch.arange(40)), num_outputs=40)

    data = load(0)
    train, val = (next(split.evaluation_batches(40))[1].tolist() for split in (data.train, data.val))
    assert len(val) == 4 and sorted(train + val) == list(range(40))
    assert data.fingerprint == load(0).fingerprint != load(1).fingerprint


@pytest.mark.parametrize("draw", [lambda: torch.rand(()), random.random, np.random.default_rng(0).random])
def test_validation_samples_are_never_augmented(draw):
    flipped = Mapped(lambda i: (torch.tensor([i, -1.0 if draw() < 0.5 else 1.0]), i))
    with pytest.raises(UsageError, match="other values each time"):
        from_datasets(flipped, num_outputs=SIZE, val_size=10)
    plain = Mapped(lambda i: (torch.tensor([i, 1.0]), i))
    data = from_datasets(flipped, num_outputs=SIZE, val_size=10, val_from=plain)
    (train, kept), (val, held) = (next(split.evaluation_batches(SIZE)) for split in (data.train, data.val))
    assert set(train[:, 1].tolist()) == {-1, 1} and set(val[:, 1].tolist()) == {1}
    assert sorted([*kept.tolist(), *held.tolist()]) == list(range(SIZE))


def test_an_augmenting_dataset_gives_no_validation_samples_unasked(caplog):
    data = from_datasets(Mapped(), num_outputs=SIZE)
    assert (data.val, len(data.train)) == (None, SIZE) and "data.val_from" in caplog.text
    assert len(from_datasets(Mapped(), num_outputs=SIZE, val_from="train").val) == 2


def test_a_collate_function_is_found_by_its_dotted_path(tmp_path, monkeypatch):
    (tmp_path / "my_padding.py").write_text(
        "import torch\n"
        "def pad(samples):\n"
        "    xs, ys = zip(*samples)\n"
        "    return torch.nn.utils.rnn.pad_sequence(xs, batch_first=True), torch.tensor(ys)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    split = streamed(Mapped(lambda i: (torch.ones(i + 1), i)), collate_fn="my_padding.pad")
    assert next(split.evaluation_batches(3))[0].tolist() == [[1, 0, 0], [1, 1, 0], [1, 1, 1]]


def test_digits_are_a_fixed_partition_of_scikit_learns():
    data, reference = digits(), load_digits()
    rows = [
        (*(16 * x).flatten().tolist(), int(y))
        for split in (data.train, data.val, data.test)
        for x, y in zip(*next(split.evaluation_batches(2000)), strict=True)
    ]
    assert sorted(rows) == sorted((*x, y) for x, y in zip(reference.data, reference.target, strict=True))
    torch.manual_seed(1)
    assert digits().fingerprint == data.fingerprint != digits(val_size=0).fingerprint
    assert digits(val_size=0).val is None

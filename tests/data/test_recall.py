import pytest

import sg
from sg.data import recall


def test_each_key_is_asked_once_and_labelled_with_its_value():
    data = recall(pairs=3, symbols=5, samples=200)
    assert (data.input_shape, data.num_outputs) == ((9,), 10)
    orders = set()
    for tokens, labels in zip(data.train.x.tolist(), data.train.y.tolist(), strict=True):
        keys, values, asked = tokens[0:6:2], tokens[1:6:2], tokens[6:]
        assert len(set(keys)) == 3 and sorted(asked) == sorted(keys)
        assert max(keys) < 5 <= min(values) <= max(values) < 10
        assert labels == [-100] * 6 + [values[keys.index(key)] for key in asked]
        orders.add(tuple(map(keys.index, asked)))
    assert len(orders) == 6


def test_the_splits_differ_and_depend_only_on_the_seed():
    data = recall(samples=2000)
    assert (
        len({tuple(row) for split in (data.train, data.val, data.test) for row in split.x.tolist()}) == 6000
    )
    assert data.fingerprint == recall(samples=2000).fingerprint != recall(samples=2000, seed=1).fingerprint


def test_more_pairs_than_keys_are_refused():
    with pytest.raises(sg.UsageError, match=r"data\.pairs"):
        recall(pairs=6, symbols=5)

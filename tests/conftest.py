import gc
import os
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from hypothesis import settings

settings.register_profile("sg", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("sg")


@pytest.fixture(autouse=True)
def _repeatable():
    torch.set_num_threads(1)
    torch.manual_seed(0)


@pytest.fixture
def data_root():
    if not os.environ.get("SG_DATA_ROOT"):
        pytest.skip("needs the real data sets: set SG_DATA_ROOT")
    return Path(os.environ["SG_DATA_ROOT"]).resolve()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


def pytest_addoption(parser):
    parser.addoption(
        "--exhaustive", action="store_true", help="also run the slowest tests, and every combination"
    )


def pytest_collection_modifyitems(config, items):
    """`sampled("delay")` keeps one delay for each value of the test's other parameters, each in its turn."""
    tests = defaultdict(lambda: defaultdict(list))
    for item in () if config.getoption("exhaustive") else items:
        if marker := item.get_closest_marker("sampled"):
            others = [value for name, value in item.callspec.params.items() if name not in marker.args]
            tests[item.function][repr(others)].append(item)
    left_out = {
        item
        for groups in tests.values()
        for turn, group in enumerate(groups.values())
        for item in group
        if item is not group[turn % len(group)]
    }
    if not config.getoption("exhaustive"):
        left_out |= {item for item in items if item.get_closest_marker("exhaustive")}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all of PyTorch and transformers


def pytest_sessionfinish():
    gc.unfreeze()

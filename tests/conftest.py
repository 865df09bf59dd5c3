import os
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

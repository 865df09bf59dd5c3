import gc
from contextlib import nullcontext

import pytest

from tests.distributed.ranks import started


@pytest.fixture(scope="package")
def two_ranks():
    with started(2) as ranks:
        yield ranks


@pytest.fixture(scope="module", autouse=True)
def _quick_collections():
    """Each full collection would otherwise go through all that Transformers has imported."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def plain_draws(monkeypatch):
    """The stages draw from PyTorch's generator in turn, as a plain loop does, and are not seeded apart."""
    monkeypatch.setattr("sg.stages.part.seeded", lambda *key, device: nullcontext())

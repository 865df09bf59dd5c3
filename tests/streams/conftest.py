import pytest


@pytest.fixture(autouse=True)
def _gpu_optimisers(request, monkeypatch):
    """On the simulated GPU, optimisers take their rate as a tensor, as they do on a real one."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr("sg.stages.learner._on_gpu", lambda parameter: True)

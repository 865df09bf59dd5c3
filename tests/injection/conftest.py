import pytest


def pytest_collection_modifyitems(items):
    """Normal use gives no warning. PyTorch's notices about its own deprecated parts do not count."""
    for item in items:
        if item.path.parent.name == "injection":
            item.add_marker(pytest.mark.filterwarnings("error::UserWarning"), append=False)

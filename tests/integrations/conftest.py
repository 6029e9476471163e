import pytest


@pytest.fixture
def url(root):
    """An empty folder on each backend, as a tffs:// URL."""
    return "tffs://" + root.removeprefix("gs://")

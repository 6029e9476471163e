"""The `gcs_emulator` fixture. Pytest loads this in every run, so it imports nothing heavy."""

from collections.abc import Iterator

import pytest

from tffs_emulator.emulator import Emulator

__all__ = ["gcs_emulator"]


@pytest.fixture
def gcs_emulator(monkeypatch: pytest.MonkeyPatch) -> Iterator[Emulator]:
    """An empty, running GCS emulator that STORAGE_EMULATOR_HOST points at.

    Example:
        ```python
        def test_upload(gcs_emulator):
            gcs_emulator.create_bucket("data")
            fsspec.filesystem("tffs").pipe("data/a", b"x")
            assert gcs_emulator.get("data", "a") == b"x"
        ```
    """
    with Emulator() as emulator:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", emulator.url)
        yield emulator

import pytest
from tffs_emulator import Emulator

from tests.emulator.client import Client


@pytest.fixture
def emulator(gcs_emulator):
    """An emulator with an empty bucket named "bucket"."""
    gcs_emulator.create_bucket("bucket")
    return gcs_emulator


@pytest.fixture
def api(emulator):
    with Client(emulator.url) as client:
        yield client


@pytest.fixture
def on_disk(tmp_path):
    """An emulator with a bucket, a client for it, and the folder of its body files."""
    with Emulator(filesystem_root=tmp_path / "root") as emulator, Client(emulator.url) as client:
        # Without soft delete, a deleted object's files go at once.
        emulator.create_bucket("bucket", softDeletePolicy={"retentionDurationSeconds": 0})
        yield emulator, client, tmp_path / "root" / "tffs-emulator.blobs"

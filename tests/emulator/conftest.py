import os
import subprocess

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


@pytest.fixture
def bucket(emulator):
    from google.cloud import storage

    client = storage.Client.create_anonymous_client()
    yield client.bucket("bucket")
    client.close()


@pytest.fixture
def run(emulator, tmp_path):
    """Run a program whose every way out, and to credentials, leads to the emulator."""
    address = emulator.url.removeprefix("http://")
    env = {
        "PATH": os.environ["PATH"],
        "HOME": str(tmp_path),
        "http_proxy": emulator.url,
        "https_proxy": emulator.url,
        "no_proxy": "127.0.0.1",
        "NO_GCE_CHECK": "true",
        "GCE_METADATA_ROOT": address,
        "GCE_METADATA_HOST": address,
        "STORAGE_EMULATOR_HOST": emulator.url,
        "DISABLE_GCS_PYTHON_CLIENT_OTEL_BUCKET_METADATA": "true",
    }

    def run(*command, **variables):
        result = subprocess.run(
            command, env=env | variables, cwd=tmp_path, capture_output=True, timeout=120
        )
        assert result.returncode == 0, result.stderr.decode()
        return result.stdout

    return run

import os
import shutil
import signal
import subprocess

import pytest
from tffs_emulator import Emulator

from tests.emulator.client import BUCKETS, Client
from tests.emulator.process import COMMAND, FREE_HTTP, running, wait_until


@pytest.fixture
def data(tmp_path):
    for name in ("bucket/a.json", "bucket/dir/b.gz", "bucket/c", "loose", "Bad Name/x"):
        path = tmp_path / "data" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"seed")
    (tmp_path / "data/empty").mkdir()
    (tmp_path / "data/bucket/link").symlink_to(tmp_path / "data/loose")
    (tmp_path / "data/bucket/bad\nname").touch()
    return tmp_path / "data"


def test_folders_become_buckets_and_regular_files_objects(data):
    with Emulator(data=data) as emulator, Client(emulator.url) as api:
        buckets = api.send("GET", BUCKETS, project="p").json["items"]
        assert [bucket["name"] for bucket in buckets] == ["bucket", "empty"]
        assert {item["name"]: item["contentType"] for item in api.list().json["items"]} == {
            "a.json": "application/json",
            "c": "application/octet-stream",
            "dir/b.gz": "application/octet-stream",
        }


def test_a_missing_folder_is_ignored(tmp_path):
    with Emulator(data=tmp_path / "absent") as emulator, Client(emulator.url) as api:
        assert "items" not in api.send("GET", BUCKETS, project="p").json


def test_nothing_is_written_back_and_reseed_restores(data):
    with Emulator(data=data) as emulator, Client(emulator.url) as api:
        api.compose("c", ["c", "c"])
        assert (data / "bucket/c").read_bytes() == b"seed"
        assert api.send("POST", "/_internal/reseed").status == 200
        assert api.download("c").body == b"seed"


def test_a_restart_loads_changed_files_and_undoes_no_clients_work(data, tmp_path):
    emulator = Emulator(data=data, filesystem_root=tmp_path / "root")
    with emulator, Client(emulator.url) as api:
        api.upload("c", b"the client's")
        api.delete("dir/b.gz")
        api.send("DELETE", f"{BUCKETS}/empty")
    (data / "bucket/a.json").write_bytes(b"edited")
    with emulator, Client(emulator.url) as api:
        stored = {name: emulator.get("bucket", name) for name in emulator.names("bucket")}
        assert stored == {"a.json": b"edited", "c": b"the client's"}
        assert api.send("GET", f"{BUCKETS}/empty").status == 404


def test_sigterm_ends_the_loading_and_leaves_nothing(data, tmp_path):
    with (data / "bucket/endless").open("wb") as sparse:
        sparse.truncate(4 << 30)
    (scratch := tmp_path / "scratch").mkdir()
    command = [*COMMAND, *FREE_HTTP, "-data", data, "-log-level=error"]
    env = os.environ | {"TMPDIR": str(scratch)}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE) as process:
        wait_until(lambda: any(f.stat().st_size > 100 for f in scratch.glob("*/*.blobs/*")))
        process.send_signal(signal.SIGTERM)
        assert (process.wait(60), process.stdout.read()) == (0, b"")
    assert not list(scratch.iterdir())


@pytest.mark.parametrize("private", [".", "bucket/dir", "bucket/c"])
def test_what_cannot_be_read_is_named_and_skipped(data, private):
    command = COMMAND
    if os.geteuid() == 0:
        if not shutil.which("setpriv"):
            pytest.skip("root reads everything")
        command = ("setpriv", "--bounding-set=-dac_override,-dac_read_search", *COMMAND)
    (data / private).chmod(0)
    try:
        with running(*FREE_HTTP, "-data", data, command=command) as (process, api):
            assert api.stat("a.json").status == (404 if private == "." else 200)
            process.terminate()
            assert f"skipping {str(data / private)!r}" in process.stderr.read()
    finally:
        (data / private).chmod(0o700)

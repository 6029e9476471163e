import signal
import subprocess

import psutil
import pytest
from click.testing import CliRunner
from tffs_emulator.cli import main

from tests.emulator.client import BUCKETS, Client
from tests.emulator.process import COMMAND, FREE_HTTP, running


@pytest.mark.parametrize(
    "spell",
    [
        lambda name, value: ([f"-{name}", value], {}),
        lambda name, value: ([f"--{name}", value], {}),
        lambda name, value: ([f"-{name}={value}"], {}),
        lambda name, value: ([], {f"FAKE_GCS_{name.upper().replace('-', '_')}": str(value)}),
    ],
    ids=["one dash", "two dashes", "equals sign", "variable"],
)
def test_fake_gcs_servers_flags(tmp_path, spell):
    (tmp_path / "data/bucket").mkdir(parents=True)
    (tmp_path / "data/bucket/a").write_bytes(b"seeded")
    flags, env = [], {}
    for name, value in {
        "scheme": "http",
        "host": "127.0.0.1",
        "port": 0,
        "data": tmp_path / "data",
        "filesystem-root": tmp_path / "root",
        "external-url": "http://out:1",
        "public-host": "gcs.test",
        "location": "EU",
    }.items():
        more_flags, more_env = spell(name, value)
        flags, env = flags + more_flags, env | more_env
    with running(*flags, env=env) as (process, api):
        assert process.stderr.readline() == f"server started at {api.url}\n"
        assert api.send("GET", "/a", None, {"Host": "bucket.gcs.test"}).body == b"seeded"
        bucket = api.send("GET", f"{BUCKETS}/bucket").json
        assert (bucket["location"], bucket["selfLink"]) == ("EU", f"http://out:1{BUCKETS}/bucket")
    assert (tmp_path / "root/tffs-emulator.sqlite").exists()


def test_by_default_it_serves_https_on_loopback_and_keeps_nothing(tmp_path):
    with running("--port=0", env={"TMPDIR": str(tmp_path)}) as (process, api):
        assert api.url.startswith("https://127.0.0.1:")
        assert {each.laddr.ip for each in psutil.Process(process.pid).net_connections()} == {
            "127.0.0.1"
        }
        assert api.send("POST", BUCKETS, {"name": "bucket"}).status == 200
        assert list(tmp_path.iterdir())
        process.send_signal(signal.SIGTERM)
        assert process.wait(30) == 0
    assert not list(tmp_path.iterdir())


def test_a_flag_overrides_its_variable_and_memory_overrides_the_root(tmp_path):
    flags = ("-scheme=both", "-port=0", "-port-http=0", "-backend=memory")
    env = {"FAKE_GCS_SCHEME": "http", "FAKE_GCS_FILESYSTEM_ROOT": str(tmp_path)}
    with (
        running(*flags, env=env) as (process, secure),
        Client(process.stdout.readline().strip()) as plain,
    ):
        assert (secure.url[:6], plain.url[:6]) == ("https:", "http:/")
        assert plain.send("POST", BUCKETS, {"name": "bucket"}).status == 200
    assert not list(tmp_path.iterdir())


def test_our_own_flags():
    bearer = {"Authorization": "Bearer secret"}
    fault = '{"kind": "status", "call": "download", "status": 502}'
    flags = ("--strict-limits", "-token=secret", "--profile=cloud", "--no-md5", "-fault", fault)
    with running(*FREE_HTTP, *flags) as (_, api):
        assert api.stat("a").status == 401
        api.send("POST", BUCKETS, {"name": "bucket"}, bearer)
        assert "md5Hash" not in api.upload("a", b"x", bearer).json
        assert any(api.upload("a", b"x", bearer).status == 429 for _ in range(10))
        assert [api.download("a", bearer).status for _ in range(2)] == [502, 200]


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        (["--profile", "moon"], "'cloud'"),
        (["--fault", "cut"], "a fault is a JSON object"),
        (["--fault", '{"kind": "cut", "bytes": 1}'], "a fault has no 'bytes'"),
        (["--external-url", "out"], "must look like http://host:port"),
    ],
)
def test_a_bad_flag_is_explained(flags, advice):
    result = subprocess.run([*COMMAND, *FREE_HTTP, *flags], capture_output=True, text=True)
    assert result.returncode and advice in result.stderr and "Traceback" not in result.stderr


def test_flags_that_have_no_effect_are_named_and_it_starts():
    with running(*FREE_HTTP, "-port-http", "1", "-event.bucket", "bucket") as (process, _):
        assert "port_http has no effect" in process.stderr.readline()
        assert "event settings have no effect" in process.stderr.readline()


@pytest.mark.parametrize("flag", ["-event.topic", "-hots"])
def test_an_unknown_flag_with_one_dash_is_named_whole(flag):
    result = CliRunner().invoke(main, ["-scheme", "http", f"{flag}=x"])
    assert result.exit_code == 2 and flag in result.output

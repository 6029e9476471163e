"""Strict limits, profiles, the token, the request log, the soft-delete count and /_internal."""

import asyncio
import time

import pytest
from tffs_emulator import Emulator, RequestRecord, profiles

from tests.emulator.client import BUCKETS, MIB, QUANTUM, Client, md5
from tests.emulator.process import wait_until

BEARER = {"Authorization": "Bearer secret"}


def configure(api, **settings):
    return api.send("PUT", "/_internal/config", settings)


@pytest.mark.parametrize(
    "write",
    [
        lambda api: api.upload("a", b"x"),
        lambda api: api.compose("a", ["source"]),
        lambda api: api.copy("source", "a"),
        lambda api: api.patch("source", {}),
    ],
    ids=["upload", "compose", "copy", "patch"],
)
def test_strict_limits_refuse_a_burst_on_one_name(emulator, api, write):
    api.upload("source", b"x")
    assert {write(api).status for _ in range(3)} == {200}
    emulator.strict_limits = True
    refused = [reply for reply in (write(api) for _ in range(10)) if reply.status != 200]
    assert {reply.refusal for reply in refused} == {(429, "rateLimitExceeded")}
    assert b"usageLimits" in refused[0].body
    assert api.upload("other", b"x").status == 200


def test_an_upload_that_the_rate_limit_stopped_can_be_finished_later(emulator, api):
    configure(api, strictLimits=True)
    sessions = [api.start_upload({"name": "a"}) for _ in range(10)]
    refused = [session for session in sessions if api.chunk(session, "0-0/1", b"x").status == 429]
    wait_until(lambda: api.chunk(refused[0], "*/1").status == 200)
    assert emulator.get("bucket", "a") == b"x"


class Clock:
    """Stands still except for the sleeps of the profiles."""

    def __init__(self, monkeypatch):
        self.now = time.monotonic()
        monkeypatch.setattr(profiles, "time", self)
        monkeypatch.setattr(profiles, "asyncio", self)

    def monotonic(self):
        return self.now

    async def sleep(self, seconds):
        self.now += seconds


def test_the_cloud_profile_paces_both_directions(emulator, api):
    configure(api, profile="cloud")
    assert emulator.profile == "cloud"
    for transfer in (lambda: api.upload("a", bytes(10_000_000)), lambda: api.download("a")):
        start = time.monotonic()
        assert transfer().status == 200
        # 30 ms and 100 MB/s. A busy machine can only add to that.
        assert time.monotonic() - start > 0.12


def test_streams_share_the_link(monkeypatch):
    clock, network = Clock(monkeypatch), profiles.Network("cloud")

    async def transfer():
        for _ in range(10_000):
            await network.throttle("out").admit(125_000)

    start = clock.now
    asyncio.run(transfer())
    assert clock.now - start == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(
    "name, streams, burst",
    [("wide", 125, MIB), ("far", 50, MIB), ("trickle", 30, 65536), ("thin", 1, 65536)],
)
def test_each_profile_takes_its_own_width_to_fill(monkeypatch, name, streams, burst):
    clock, network = Clock(monkeypatch), profiles.Network(name)
    throttle, start = network.throttle("out"), clock.now
    asyncio.run(throttle.admit(int(network.profile.link_rate)))
    assert clock.now - start == pytest.approx(streams, abs=0.01)
    assert throttle.step == burst


def test_one_transfer_in_twenty_straggles():
    network = profiles.Network("stragglers")
    rates = [network.throttle("out").rate for _ in range(2000)]
    assert set(rates) == {100e6, 5e6}
    assert rates.count(5e6) == pytest.approx(100, abs=30)


def test_a_token_guards_everything_but_health_and_a_started_session(emulator, api):
    emulator.token = "secret"
    assert api.upload("a", b"x").refusal == (401, "required")
    assert api.upload("a", b"x", {"Authorization": "Bearer old"}).refusal == (401, "authError")
    assert api.send("PUT", "/bucket/a", b"x").refusal == (401, "AuthenticationRequired")
    assert configure(api, token=None).status == 401
    assert api.send("GET", "/_internal/healthcheck").status == 200
    assert emulator.names("bucket") == []
    assert api.chunk(api.start_upload({"name": "a"}, BEARER), "*/0").status == 200
    api.send("PUT", "/_internal/config", {"token": None}, BEARER)
    assert api.stat("a").status == 200


def test_the_log_records_each_request(emulator, api):
    api.upload("a", b"12345")
    api.download("a", {"Range": "bytes=1-2"})
    api.stat("absent")
    upload, download, stat = emulator.requests
    assert (upload.call, upload.name, upload.bytes_in) == ("upload", "a", 5)
    assert download == RequestRecord(
        "GET", "download", "bucket", "a", 206, {"alt": "media"}, "bytes=1-2", 0, 2
    )
    assert (stat.call, stat.status) == ("stat", 404)
    over_http = api.send("GET", "/_internal/requests").json["requests"]
    assert [RequestRecord(**record) for record in over_http] == emulator.requests
    api.send("DELETE", "/_internal/requests")
    assert emulator.requests == []


def test_the_log_holds_no_secret(emulator, api):
    session = api.start_upload({"name": "a"})
    api.chunk(session, "*/0")
    api.send("GET", "/bucket/a?X-Goog-Signature=signed")
    log = repr(emulator.requests)
    assert session.rpartition("=")[2] not in log and "signed" not in log


def test_soft_delete_counts_what_is_replaced_or_deleted_the_ordinary_way(emulator, api):
    for name, size in (("log", 100), ("piece", 10)):
        api.upload(name, bytes(size))
    api.compose("log", ["log", "piece"], {"deleteSourceObjects": True})
    api.move("log", "moved")
    assert emulator.soft_deleted_bytes == 0
    api.compose("moved", ["moved", "moved"])
    assert emulator.soft_deleted_bytes == 110
    api.delete("moved")
    assert api.send("GET", "/_internal/stats").json == {"softDeletedBytes": 330}


@pytest.mark.parametrize(
    "setting",
    [{"softDeletePolicy": {"retentionDurationSeconds": 0}}, {"versioning": {"enabled": True}}],
)
def test_soft_delete_counts_nothing_when_off_or_while_versions_remain(emulator, api, setting):
    api.send("PATCH", f"{BUCKETS}/bucket", setting)
    api.upload("a", b"x")
    assert (api.delete("a").status, emulator.soft_deleted_bytes) == (204, 0)


def test_config_sets_the_addresses(api):
    assert configure(api, externalUrl="http://out:1/", publicHost="gcs.test").status == 200
    assert api.upload("a", b"x").json["mediaLink"].startswith("http://out:1/download/")
    assert api.send("GET", "/a", None, {"Host": "bucket.gcs.test:80"}).body == b"x"


@pytest.mark.parametrize(
    "bad", [{"profile": "moon"}, {"externalUrl": "out"}, {"token": "a b"}, {"misspelt": 1}]
)
def test_a_bad_setting_changes_none(emulator, api, bad):
    assert configure(api, strictLimits=True, **bad).refusal == (400, "invalid")
    assert not emulator.strict_limits


def test_delete_all_empties_the_store(on_disk):
    _, api, files = on_disk
    api.upload("a", b"x")
    api.chunk(api.start_upload({"name": "b"}), f"0-{QUANTUM - 1}/*", bytes(QUANTUM))
    assert api.send("POST", "/_internal/delete_all").status == 200
    assert "items" not in api.send("GET", BUCKETS, project="p").json
    assert not list(files.iterdir())


def test_without_md5_only_a_claimed_one_is_computed():
    data = bytes(2 * MIB)
    with Emulator(md5=False) as emulator, Client(emulator.url) as api:
        emulator.create_bucket("bucket")
        assert "md5Hash" not in api.upload("a", data).json
        assert api.upload("a", data, {"X-Goog-Hash": f"md5={md5(b'')}"}).status == 400
        session = api.start_upload({"name": "a"})
        api.chunk(session, f"0-{len(data) - 1}/*", data)
        finished = api.chunk(session, f"*/{len(data)}", b"", {"X-Goog-Hash": f"md5={md5(data)}"})
        assert finished.json["md5Hash"] == md5(data)

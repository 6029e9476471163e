import http.client
import random

import pytest
from tffs_emulator import Emulator, Fault

from tests.emulator.client import KIB, MIB, QUANTUM, Client, crc32c
from tests.emulator.process import wait_until

DATA = random.Random(0).randbytes(MIB)


def stat_statuses(api, count):
    return [api.stat("a").status for _ in range(count)]


def test_a_status_fault_hits_only_what_matches_and_changes_nothing(emulator, api):
    emulator.inject(Fault("status", call="upload", name="*.log", status=429))
    assert api.stat("a.log").status == 404
    assert api.upload("a.txt", b"x").status == 200
    assert api.upload_multipart({"name": "a.log"}, b"x").refusal == (429, "rateLimitExceeded")
    assert (emulator.names("bucket"), emulator.faults_fired) == (["a.txt"], 1)
    assert api.upload("a.log", b"x").status == 200


def test_faults_skip_repeat_and_fire_oldest_first(emulator, api):
    emulator.inject(Fault("status", skip=1, times=2))
    emulator.inject(Fault("status", status=500, skip=1))
    assert stat_statuses(api, 5) == [404, 503, 503, 500, 404]


def test_a_random_fault_repeats_with_its_seed(emulator, api):
    runs = []
    for seed in (1, 1, 2):
        emulator.clear_faults()
        emulator.inject(Fault("status", times=None, probability=0.5, seed=seed))
        runs.append(stat_statuses(api, 40))
    assert runs[0] == runs[1] != runs[2]
    assert set(runs[0]) == {404, 503}


@pytest.mark.parametrize("after", [0, 1, 300 * KIB])
def test_a_download_is_cut_at_the_byte(emulator, api, after):
    api.upload("a", DATA)
    emulator.inject(Fault("cut", call="download", after=after))
    with pytest.raises(http.client.IncompleteRead) as caught:
        api.download("a")
    assert caught.value.partial == DATA[:after]
    assert api.download("a").body == DATA


def test_a_fault_waits_for_a_body_that_is_long_enough(emulator, api):
    api.upload("a", DATA)
    emulator.inject(Fault("cut", call="download", after=10))
    assert api.download("a", {"Range": "bytes=0-9"}).body == DATA[:10]
    assert emulator.faults_fired == 0


def test_a_cut_upload_stores_nothing(emulator, api):
    emulator.inject(Fault("cut", call="upload", after=KIB))
    with pytest.raises(ConnectionError):
        api.upload("a", DATA)
    assert emulator.names("bucket") == []


def test_a_stalled_download_goes_silent_and_holds_up_nobody(emulator, api):
    api.upload("a", DATA)
    emulator.inject(Fault("stall", call="download", after=5))
    with Client(emulator.url) as stalled:
        stalled.connection.request("GET", "/bucket/a")
        reply = stalled.connection.getresponse()
        assert reply.read(5) == DATA[:5]
        assert api.download("a").body == DATA
        stalled.connection.sock.settimeout(0.1)
        with pytest.raises(TimeoutError):
            reply.read(1)


def test_stopping_ends_a_stalled_request():
    with Emulator() as emulator, Client(emulator.url) as api:
        emulator.create_bucket("bucket")
        emulator.inject(Fault("stall", call="upload"))
        api.connection.request("PUT", "/bucket/a", b"data")
        wait_until(lambda: emulator.faults_fired)
        emulator.stop()
        with pytest.raises(ConnectionError):
            api.connection.getresponse()


def test_a_corrupt_download_has_one_wrong_byte_under_the_right_hash(emulator, api):
    api.upload("a", DATA)
    emulator.inject(Fault("corrupt", call="download", after=300 * KIB))
    reply = api.download("a")
    pairs = zip(reply.body, DATA, strict=True)
    assert [index for index, (got, sent) in enumerate(pairs) if got != sent] == [300 * KIB]
    assert crc32c(DATA) in reply.headers["x-goog-hash"]


def test_a_corrupt_upload_is_caught_only_by_a_checksum(emulator, api):
    emulator.inject(Fault("corrupt", call="upload", times=2))
    assert api.upload("a", DATA, {"X-Goog-Hash": f"crc32c={crc32c(DATA)}"}).status == 400
    assert api.upload("a", DATA).json["crc32c"] != crc32c(DATA)


def test_a_lost_reply_follows_the_commit(emulator, api):
    api.upload("a", b"x")
    emulator.inject(Fault("lost_reply", call="compose"))
    assert api.compose("a", ["absent"]).status == 404
    with pytest.raises(ConnectionError):
        api.compose("a", ["a", "a"])
    assert emulator.get("bucket", "a") == b"xx"


def test_a_short_acknowledgement_keeps_half_of_even_the_last_chunk(emulator, api):
    session = api.start_upload({"name": "a"})
    emulator.inject(Fault("short_ack"))
    reply = api.chunk(session, f"0-{MIB - 1}/{MIB}", DATA)
    assert (reply.status, reply.headers["Range"]) == (308, f"bytes=0-{2 * QUANTUM - 1}")
    reply = api.chunk(session, f"{2 * QUANTUM}-{MIB - 1}/{MIB}", DATA[2 * QUANTUM :])
    assert reply.json["crc32c"] == crc32c(DATA)


def test_an_empty_page_has_a_token_that_goes_on(emulator, api):
    api.upload("a", b"")
    emulator.inject(Fault("empty_page"))
    page = api.list().json
    assert "items" not in page
    assert len(api.list(pageToken=page["nextPageToken"]).json["items"]) == 1


def test_a_slow_reply_trickles(emulator, api):
    api.upload("a", DATA)
    emulator.inject(Fault("slow", call="download", after=KIB, rate=100))
    api.connection.request("GET", "/bucket/a")
    assert api.connection.getresponse().read(KIB + 3) == DATA[: KIB + 3]
    assert emulator.requests[-1].bytes_out < 64 * KIB


@pytest.mark.parametrize(
    "fields",
    [
        {"kind": "explode"},
        {"kind": "status", "status": 200},
        {"kind": "status", "call": "get"},
        {"kind": "status", "times": 0},
        {"kind": "status", "probability": 2},
        {"kind": "cut", "after": "1"},
        {"kind": "short_ack", "call": "download"},
    ],
)
def test_a_senseless_fault_is_refused_in_python_and_over_http(api, fields):
    with pytest.raises(ValueError):
        Fault(**fields)
    assert api.send("POST", "/_internal/faults", fields).refusal == (400, "invalid")


def test_faults_over_http(api):
    api.send("POST", "/_internal/faults", {"kind": "status", "call": ["stat"], "times": 2})
    assert api.stat("a").status == 503
    state = api.send("GET", "/_internal/faults").json
    assert (state["fired"], [fault["kind"] for fault in state["pending"]]) == (1, ["status"])
    api.send("DELETE", "/_internal/faults")
    assert api.stat("a").status == 404

import gzip
import random

import pytest
from tffs_emulator import Emulator

from tests.emulator.client import MIB, Client, crc32c, md5, path_of

DATA = b"0123456789"
PACKED = gzip.compress(DATA)


@pytest.mark.parametrize(
    ("asked", "status", "content_range", "body"),
    [
        ("bytes=2-4", 206, "bytes 2-4/10", b"234"),
        ("bytes=0-", 206, "bytes 0-9/10", DATA),
        ("bytes=8-99", 206, "bytes 8-9/10", b"89"),
        ("bytes=-3", 206, "bytes 7-9/10", b"789"),
        ("bytes=-99", 206, "bytes 0-9/10", DATA),
        ("bytes=5-2", 200, None, DATA),
        ("bytes=0-1,4-5", 200, None, DATA),
        ("nonsense", 200, None, DATA),
    ],
)
def test_ranges(api, asked, status, content_range, body):
    api.upload("a", DATA)
    reply = api.download("a", {"Range": asked})
    assert (reply.status, reply.headers["Content-Range"]) == (status, content_range)
    assert reply.body == body


@pytest.mark.parametrize(("data", "asked"), [(DATA, "10-"), (b"", "0-"), (b"", "0-5")])
def test_a_range_past_the_end_is_refused(api, data, asked):
    api.upload("a", data)
    reply = api.download("a", {"Range": f"bytes={asked}"})
    assert reply.refusal == (416, "requestedRangeNotSatisfiable")
    assert reply.headers["Content-Range"] == f"bytes */{len(data)}"


def test_only_a_json_206_has_no_hash(emulator, api):
    emulator.put("bucket", "a", DATA)
    everything, hashes = {"Range": "bytes=0-"}, f"crc32c={crc32c(DATA)},md5={md5(DATA)}"
    assert api.download("a", everything).headers["x-goog-hash"] is None
    assert api.download("a").headers["x-goog-hash"] == hashes
    assert api.send("GET", "/bucket/a", None, everything).headers["x-goog-hash"] == hashes


def test_a_ranged_reply_describes_the_whole_object(emulator, api):
    resource = emulator.put("bucket", "a", DATA, cacheControl="no-cache", contentLanguage="de")
    headers = api.send("GET", path_of("a"), None, {"Range": "bytes=1-2"}, alt="media").headers
    expected = {
        "x-goog-generation": resource["generation"],
        "x-goog-metageneration": "1",
        "x-goog-hash": None,
        "x-goog-stored-content-length": "10",
        "x-goog-stored-content-encoding": "identity",
        "x-goog-storage-class": "STANDARD",
        "Content-Type": "application/octet-stream",
        "Content-Length": "2",
        "Cache-Control": "no-cache",
        "Content-Language": "de",
    }
    assert {name: headers[name] for name in expected} == expected
    assert headers["ETag"] and headers["Last-Modified"]


def test_etag_conditions(api):
    etag = api.upload("a", DATA).json["etag"]
    assert api.download("a", {"If-Match": etag}).status == 200
    assert api.download("a", {"If-Match": "other"}).status == 412
    assert api.download("a", {"If-None-Match": etag}).status == 304


def test_gzip_is_inflated_and_the_range_ignored(api):
    api.upload("a", PACKED, contentEncoding="gzip")
    reply = api.download("a", {"Range": "bytes=2-3"})
    assert (reply.status, reply.body) == (200, DATA)
    assert reply.headers["x-goog-stored-content-encoding"] == "gzip"
    assert "Content-Length" not in reply.headers and "Content-Encoding" not in reply.headers


@pytest.mark.parametrize(
    ("fields", "accepted"), [({}, "gzip"), ({"cacheControl": "no-transform"}, "identity")]
)
def test_gzip_is_served_as_stored_when_either_side_asks(emulator, api, fields, accepted):
    emulator.put("bucket", "a", PACKED, contentEncoding="gzip", **fields)
    reply = api.download("a", {"Range": "bytes=2-5", "Accept-Encoding": accepted})
    assert (reply.body, reply.headers["Content-Encoding"]) == (PACKED[2:6], "gzip")


def test_a_compressed_type_loses_its_outer_layer_whatever_is_accepted(emulator, api):
    emulator.put("bucket", "a", PACKED, contentEncoding="gzip", contentType="application/gzip")
    emulator.put("bucket", "b.gz", PACKED, contentType="application/gzip")
    assert api.download("a", {"Accept-Encoding": "gzip"}).body == DATA
    assert api.download("b.gz").body == PACKED


def test_every_member_of_a_large_gzip_object_is_inflated(api):
    plain = bytes(3 * MIB)
    api.upload("a", gzip.compress(plain) + PACKED, contentEncoding="gzip")
    assert api.download("a").body == plain + DATA


def test_data_that_only_claims_to_be_gzip_is_refused(api):
    api.upload("a", DATA, contentEncoding="gzip")
    assert api.download("a").refusal == (400, "invalid")


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_reply_under_way_keeps_to_its_generation(scheme):
    piece = random.Random(0).randbytes(MIB)
    with Emulator(scheme=scheme) as emulator, Client(emulator.url) as api:
        emulator.create_bucket("bucket")
        api.upload("a", piece)
        api.compose("a", ["a"] * 32)
        api.connection.request("GET", "/bucket/a")
        reply = api.connection.getresponse()
        start = reply.read(10)
        emulator.put("bucket", "a", b"new")
        assert start + reply.read() == piece * 32

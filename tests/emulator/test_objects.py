"""Uploads that take one request, metadata, deletion and versions."""

import gzip
import json
import random
import re

import pytest

from tests.emulator.client import (
    BUCKETS,
    MIB,
    UPLOAD,
    crc32c,
    md5,
    multipart_body,
    path_of,
)
from tests.emulator.process import wait_until

MULTIPART = {"Content-Type": "multipart/related; boundary=edge"}


def test_the_resource_describes_the_stored_bytes(api):
    resource = api.upload("dir/a", b"123456789", {"Content-Type": "text/csv"}).json
    expected = {
        "kind": "storage#object",
        "id": f"bucket/dir/a/{resource['generation']}",
        "bucket": "bucket",
        "name": "dir/a",
        "size": "9",
        "metageneration": "1",
        "crc32c": "4waSgw==",
        "md5Hash": md5(b"123456789"),
        "contentType": "text/csv",
        "storageClass": "STANDARD",
    }
    assert expected.items() <= resource.items()
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z", resource["updated"])
    assert api.send("GET", resource["selfLink"]).json == resource
    assert api.send("GET", resource["mediaLink"]).body == b"123456789"


def test_an_empty_object_has_the_checksum_of_nothing(api):
    assert api.upload("a", b"").json["crc32c"] == "AAAAAA=="
    assert api.download("a").body == b""


def test_links_follow_the_host_that_the_client_used(api):
    headers = {"Host": "gcs.example:1234", "X-Forwarded-Proto": "https"}
    assert api.upload("a", b"", headers).json["mediaLink"].startswith("https://gcs.example:1234/")


def test_every_reply_has_an_upload_id(api):
    for reply in (api.upload("a", b"x"), api.download("a"), api.stat("absent")):
        assert reply.headers["X-GUploader-UploadID"]


@pytest.mark.parametrize(
    "name", ["a/compose", "a//b", "dir/", "a+b c", "%2F", "#?*[", "é😀", "\0", "é" * 512]
)
def test_an_odd_name_is_kept_as_it_is(emulator, api, name):
    api.upload(name, b"x")
    assert emulator.names("bucket") == [name]
    assert api.download(name).body == b"x"


@pytest.mark.parametrize(
    "name", ["", ".", "..", "a\nb", "a\rb", "é" * 512 + "a", ".well-known/acme-challenge/x"]
)
def test_a_bad_name_is_refused_by_every_write(emulator, api, name):
    api.upload("source", b"x")
    replies = [
        api.upload(name, b"x"),
        api.upload_multipart({"name": name}, b"x"),
        api.send("POST", UPLOAD, {"name": name}, uploadType="resumable"),
    ]
    if name:
        replies += [api.copy("source", name), api.move("source", name)]
        replies.append(api.compose(name, ["source"]))
    assert {reply.refusal[0] for reply in replies} == {400}
    assert emulator.names("bucket") == ["source"]


@pytest.mark.parametrize("newline", [b"\r\n", b"\n"])
@pytest.mark.parametrize("data", [b"", b"ends in CR\r", b"\r\n--edg\n\n"])
def test_a_multipart_upload_keeps_every_byte(api, newline, data):
    resource = api.upload_multipart({"name": "a"}, data, newline=newline).json
    assert (api.download("a").body, resource["contentType"]) == (data, "text/plain")


def test_a_multipart_body_may_be_split_anywhere(api):
    data = b"\r\n--edg\r\r\n-" * 3
    body = multipart_body({"name": "a"}, data, {"crc32c": crc32c(data)})
    for step in range(1, 12):
        pieces = [body[start : start + step] for start in range(0, len(body), step)]
        reply = api.send("POST", UPLOAD, pieces, MULTIPART, uploadType="multipart")
        assert reply.json["md5Hash"] == md5(data)


def test_a_large_upload_has_the_right_checksums(api):
    data = random.Random(0).randbytes(9 * MIB + 1)
    resource = api.upload_multipart({"name": "a"}, data).json
    assert (resource["crc32c"], resource["md5Hash"]) == (crc32c(data), md5(data))
    assert api.download("a").body == data


def test_a_wrong_checksum_stores_nothing(api):
    api.upload("a", b"old")
    replies = [
        api.upload("a", b"new", {"X-Goog-Hash": f"crc32c={crc32c(b'other')}"}),
        api.upload("a", b"new", {"X-Goog-Hash": f"crc32c={crc32c(b'new')}, md5={md5(b'other')}"}),
        api.upload_multipart({"name": "a", "crc32c": crc32c(b"other")}, b"new"),
        api.upload_multipart({"name": "a", "md5Hash": md5(b"other")}, b"new"),
        api.upload_multipart({"name": "a", "crc32c": "not base64"}, b"new"),
        api.upload_multipart({"name": "a"}, b"new", {"crc32c": crc32c(b"other")}),
    ]
    assert {reply.refusal for reply in replies} == {(400, "invalid")}
    assert api.download("a").body == b"old"


@pytest.mark.parametrize(
    "body",
    [
        b"",
        multipart_body({"name": "a"}),
        multipart_body({"name": "a"}, b"x")[:-8],
        multipart_body(b"{", b"x"),
        multipart_body(b"[]", b"x"),
        multipart_body(b'{"name": "\\ud800"}', b"x"),
        multipart_body(b"[" * 100_000, b"x"),
        multipart_body({"name": 1}, b"x"),
        multipart_body({"name": "a", "metadata": {"k": []}}, b"x"),
        multipart_body({"name": "a", "contentType": "a\r\nb: c"}, b"x"),
        multipart_body({"name": "a", "storageClass": "GOLD"}, b"x"),
        multipart_body({"name": "a"}, b"x", {}, {}),
    ],
    ids=lambda body: repr(body[40:80]),
)
def test_a_malformed_multipart_upload_is_refused(emulator, api, body):
    assert api.send("POST", UPLOAD, body, MULTIPART, uploadType="multipart").refusal[0] == 400
    assert emulator.names("bucket") == []


@pytest.mark.parametrize("kind", ["text/plain; boundary=edge", "multipart/related; b*0*=a; b*=b"])
def test_a_multipart_upload_needs_a_boundary(api, kind):
    body = multipart_body({"name": "a"}, b"x")
    reply = api.send("POST", UPLOAD, body, {"Content-Type": kind}, uploadType="multipart")
    assert reply.refusal == (400, "invalid")


def test_the_name_must_agree_in_url_and_body(api):
    assert api.upload_multipart({"name": "a"}, b"x", name="b").refusal == (400, "invalid")
    assert api.upload_multipart({"name": "a"}, b"x", name="a").status == 200


def test_an_upload_needs_a_length(api):
    with api.raw_socket() as connection:
        connection.sendall(f"POST {UPLOAD}?name=a HTTP/1.1\r\nHost: x\r\n\r\n".encode())
        assert connection.recv(1024).startswith(b"HTTP/1.1 411")


def test_an_object_over_5_tib_is_refused_before_its_bytes_arrive(api):
    reply = api.upload("a", b"", {"Content-Length": str((5 << 40) + 1)})
    assert reply.refusal == (413, "uploadTooLarge")


def test_an_upload_is_unseen_until_whole_and_a_broken_one_leaves_nothing(on_disk):
    emulator, api, files = on_disk
    api.upload("a", b"old")
    head = "HTTP/1.1\r\nHost: x\r\nContent-Length: 8\r\nExpect: 100-continue\r\n\r\n"
    with api.raw_socket() as connection:
        connection.sendall(f"POST {UPLOAD}?name=a {head}".encode())
        assert connection.recv(1024).startswith(b"HTTP/1.1 100 Continue")
        connection.sendall(b"half")
        wait_until(lambda: emulator.requests[-1].bytes_in == 4)
        assert api.download("a").body == b"old"
    wait_until(lambda: len(list(files.iterdir())) == 1)
    assert api.download("a").body == b"old"


def test_a_gzipped_request_is_inflated(api):
    body = gzip.compress(multipart_body({"name": "a"}, b"plain"))
    headers = MULTIPART | {"Content-Encoding": "gzip"}
    assert api.send("POST", UPLOAD, body, headers, uploadType="multipart").json["size"] == "5"


def test_custom_metadata_is_limited_to_8_kib(api):
    assert api.upload_multipart({"name": "a", "metadata": {"k": "v" * 8191}}, b"").status == 200
    assert api.upload_multipart({"name": "b", "metadata": {"k": "é" * 4096}}, b"").status == 400
    assert api.patch("a", {"metadata": {"x": ""}}).refusal == (400, "invalid")
    assert api.stat("a").json["metageneration"] == "1"


def test_patch_merges_and_put_replaces(emulator, api):
    old = emulator.put("bucket", "a", b"x", cacheControl="c", metadata={"a": "1", "b": "2"})
    patched = api.patch("a", {"metadata": {"a": None, "c": "3"}, "contentType": None}).json
    assert (patched["metadata"], patched["cacheControl"]) == ({"b": "2", "c": "3"}, "c")
    assert "contentType" not in patched
    replaced = api.send("PUT", path_of("a"), {"contentLanguage": "de", "size": "9"}).json
    assert not {"metadata", "cacheControl"} & replaced.keys()
    assert (replaced["generation"], replaced["metageneration"]) == (old["generation"], "3")
    assert (replaced["contentLanguage"], replaced["size"]) == ("de", "1")


def test_a_post_may_stand_for_a_patch(api):
    api.upload("a", b"x")
    reply = api.send(
        "POST", path_of("a"), {"cacheControl": "c"}, {"X-HTTP-Method-Override": "PATCH"}
    )
    assert reply.json["cacheControl"] == "c"


def test_fields_and_projection_shape_the_reply(api):
    api.upload("a", b"x")
    assert api.stat("a", fields="name,size", unknown="1").json == {"name": "a", "size": "1"}
    assert api.stat("a", fields="*").json == api.stat("a").json
    assert api.stat("a", projection="full").json.keys() - api.stat("a").json == {"acl", "owner"}


@pytest.mark.parametrize(
    "query",
    [{"fields": "a("}, {"alt": "x"}, {"projection": "x"}, {"ifGenerationMatch": "-1"}],
    ids=json.dumps,
)
def test_a_bad_parameter_stops_a_write(emulator, api, query):
    assert api.upload("a", b"x", **query).refusal == (400, "invalidParameter")
    assert emulator.names("bucket") == []


def test_an_unknown_route_is_not_found(api):
    assert api.send("GET", "/storage/v1/nothing").refusal == (404, "notFound")


def test_a_replaced_or_deleted_generation_is_gone_at_once(api):
    old = api.upload("a", b"old").json["generation"]
    api.upload("a", b"new")
    assert api.download("a", generation=old).refusal == (404, "notFound")
    assert api.delete("a", generation=old).status == 404
    deleted = api.delete("a")
    assert (deleted.status, deleted.body) == (204, b"")
    assert api.delete("a").refusal == (404, "notFound")


def test_versioning_keeps_old_generations(api):
    api.send("PATCH", f"{BUCKETS}/bucket", {"versioning": {"enabled": True}})
    first, second = (api.upload("a", data).json["generation"] for data in (b"1", b"2"))
    api.delete("a")
    assert api.stat("a").status == 404
    assert api.download("a", generation=first).body == b"1"
    versions = api.list(versions="true").json["items"]
    assert [item["generation"] for item in versions] == [first, second]
    assert all("timeDeleted" in item for item in versions)
    api.delete("a", generation=first)
    assert [item["generation"] for item in api.list(versions="True").json["items"]] == [second]


def test_a_hold_protects_an_object(emulator, api):
    emulator.put("bucket", "a", b"x", temporaryHold=True)
    for reply in (api.delete("a"), api.upload("a", b"y"), api.move("a", "b")):
        assert reply.refusal == (403, "objectUnderActiveHold")
    api.patch("a", {"temporaryHold": False})
    assert api.delete("a").status == 204


def test_an_idempotency_token_replays_the_first_reply_except_of_compose(api):
    token = {"X-Goog-Gcs-Idempotency-Token": "t"}
    first = api.upload("a", b"x", token, ifGenerationMatch=0).json
    assert api.upload("a", b"x", token, ifGenerationMatch=0).json == first
    doubling = {"sourceObjects": [{"name": "a"}] * 2}
    for size in ("2", "4"):
        assert api.send("POST", f"{path_of('a')}/compose", doubling, token).json["size"] == size


def test_the_json_routes_work_without_their_root(emulator, api):
    api.upload("a", b"data")
    assert api.send("GET", "/b/bucket/o/a", alt="media").body == b"data"
    assert api.send("GET", "/b", project="p").json["items"][0]["name"] == "bucket"
    assert "email_address" in api.send("GET", "/projects/p/serviceAccount").json
    emulator.create_bucket("projects")
    emulator.put("projects", "p/serviceAccount", b"an object")
    assert api.send("GET", "/projects/p/serviceAccount").body == b"an object"

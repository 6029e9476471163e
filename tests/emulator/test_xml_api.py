import hashlib

import pytest

from tests.emulator.client import MIB, crc32c, md5

S3 = "{http://s3.amazonaws.com/doc/2006-03-01/}"


def texts(document, path):
    return [element.text for element in document.iterfind(path, {"": S3[1:-1]})]


def start(api, headers=None):
    return api.send("POST", "/bucket/a?uploads", None, headers).xml.findtext(f"{S3}UploadId")


def put_part(api, upload, number, data):
    return api.send("PUT", "/bucket/a", data, uploadId=upload, partNumber=number)


def complete(api, upload, etags):
    parts = "".join(
        f"<Part><PartNumber>{number}</PartNumber><ETag>{etag}</ETag></Part>"
        for number, etag in etags
    )
    body = f"<CompleteMultipartUpload>{parts}</CompleteMultipartUpload>"
    return api.send("POST", "/bucket/a", body, uploadId=upload)


def test_put_get_head_and_delete(api):
    headers = {"Content-Type": "text/csv", "x-goog-meta-Key": "v", "Content-MD5": md5(b"data")}
    written = api.send("PUT", "/buck%65t/a%2Fb", b"data", headers)
    assert written.headers["ETag"] == f'"{hashlib.md5(b"data").hexdigest()}"'
    assert written.headers["x-goog-generation"] == api.stat("a/b").json["generation"]
    assert api.send("GET", "/bucket/a/b", None, {"Range": "bytes=1-2"}).body == b"at"
    head = api.send("HEAD", "/bucket/a/b").headers
    assert (head["Content-Length"], head["x-goog-meta-key"]) == ("4", "v")
    assert api.send("DELETE", "/bucket/a/b").status == 204
    assert api.send("DELETE", "/bucket/a/b").refusal == (404, "NoSuchKey")


def test_the_bucket_may_be_in_the_host_header(api):
    api.upload("a", b"x")
    assert api.send("GET", "/a", None, {"Host": "bucket.storage.googleapis.com"}).body == b"x"


@pytest.mark.parametrize(
    ("method", "path", "headers", "refusal"),
    [
        ("GET", "/absent/a", {}, (404, "NoSuchBucket")),
        ("GET", "/bucket/a?generation=1", {}, (404, "NoSuchKey")),
        ("GET", "/bucket/a", {"Range": "bytes=9-"}, (416, "InvalidRange")),
        ("GET", "/bucket/a", {"If-Match": '"other"'}, (412, "PreconditionFailed")),
        (
            "GET",
            "/bucket/a",
            {"If-Unmodified-Since": "Sat, 01 Jan 2000 00:00:00 GMT"},
            (412, "PreconditionFailed"),
        ),
        ("PUT", "/bucket/a", {"x-goog-if-generation-match": "0"}, (412, "PreconditionFailed")),
        ("PUT", "/bucket/a", {"x-goog-hash": f"crc32c={crc32c(b'x')}"}, (400, "BadDigest")),
        ("PUT", "/bucket/a", {"Content-MD5": md5(b"x")}, (400, "BadDigest")),
        ("PUT", "/bucket/a", {"a": "x" * 9000, "b": "x" * 9000}, (400, "InvalidArgument")),
        ("PUT", "/bucket/a?acl", {}, (400, "NotImplemented")),
        ("PUT", "/bucket/%FF", {}, (400, "InvalidArgument")),
        (
            "DELETE",
            "/bucket/a",
            {"x-goog-if-metageneration-match": "2"},
            (412, "PreconditionFailed"),
        ),
        ("POST", "/bucket/a?uploads", {"x-goog-if-generation-match": "0"}, (400, "NotImplemented")),
        ("POST", "/bucket?delete", {}, (400, "MalformedXML")),
    ],
)
def test_refusals(api, method, path, headers, refusal):
    before = api.upload("a", b"old").json
    assert api.send(method, path, None, headers).refusal == refusal
    assert api.list().json["items"] == [before]


def test_an_unchanged_object_is_not_sent_again(api):
    api.upload("a", b"x")
    headers = api.send("HEAD", "/bucket/a").headers
    for condition, source in (("If-None-Match", "ETag"), ("If-Modified-Since", "Last-Modified")):
        assert api.send("GET", "/bucket/a", None, {condition: headers[source]}).status == 304


def test_copy(emulator, api):
    emulator.put("bucket", "a b", b"x", metadata={"k": "v"})
    result = api.send("PUT", "/bucket/c", None, {"x-goog-copy-source": "/bucket/a%20b"}).xml
    assert result.tag == f"{S3}CopyObjectResult"
    assert (emulator.get("bucket", "c"), api.stat("c").json["metadata"]) == (b"x", {"k": "v"})


@pytest.mark.parametrize(
    ("query", "reply_key", "query_key"),
    [
        ({"list-type": 2}, "NextContinuationToken", "continuation-token"),
        ({}, "NextMarker", "marker"),
    ],
)
def test_both_listing_versions_page(api, query, reply_key, query_key):
    for name in ("a&<", "b/1", "b/2", "c"):
        api.upload(name, b"")
    query, found = query | {"delimiter": "/", "max-keys": 1}, []
    for is_truncated in ("true", "true", "false"):
        page = api.send("GET", "/bucket", **query).xml
        assert texts(page, "IsTruncated") == [is_truncated]
        found += texts(page, "Contents/Key") + texts(page, "CommonPrefixes/Prefix")
        query[query_key] = page.findtext(S3 + reply_key)
    assert found == ["a&<", "b/", "c"]


def test_a_listing_starts_after_a_name_and_can_encode_keys(api):
    for name in ("a", "a é"):
        api.upload(name, b"")
    page = api.send("GET", "/bucket?list-type=2&start-after=a&encoding-type=url").xml
    assert texts(page, "Contents/Key") == ["a%20%C3%A9"]


def test_bulk_delete(emulator, api):
    for name in "ab":
        api.upload(name, b"")
    body = "<Delete><Object><Key>a</Key></Object></Delete>"
    assert texts(api.send("POST", "/bucket?delete", body).xml, "Deleted/Key") == ["a"]
    assert emulator.names("bucket") == ["b"]


def test_multipart_parts_come_in_any_order_and_may_be_replaced(emulator, api):
    upload, large = start(api, {"Content-Type": "text/csv"}), bytes(5 * MIB)
    put_part(api, upload, 7, b"replaced")
    last, first = put_part(api, upload, 7, b"end"), put_part(api, upload, 1, large)
    assert last.headers["x-goog-hash"] == f"crc32c={crc32c(b'end')},md5={md5(b'end')}"
    assert emulator.names("bucket") == []
    assert (
        complete(api, upload, [(1, first.headers["ETag"]), (7, last.headers["ETag"])]).status == 200
    )
    resource = api.stat("a").json
    assert (resource["crc32c"], resource["contentType"]) == (crc32c(large + b"end"), "text/csv")
    assert "md5Hash" not in resource and api.download("a").body == large + b"end"


def test_a_bad_completion_is_refused_and_an_abort_frees_the_parts(on_disk):
    _, api, files = on_disk
    upload = start(api)
    one, two = ((number, put_part(api, upload, number, b"x").headers["ETag"]) for number in (1, 2))
    assert put_part(api, upload, 10_001, b"x").refusal == (400, "InvalidArgument")
    assert complete(api, upload, [one, two]).refusal == (400, "EntityTooSmall")
    assert complete(api, upload, [two, one]).refusal == (400, "InvalidPartOrder")
    assert complete(api, upload, [(1, "wrong")]).refusal == (400, "InvalidPart")
    assert api.send("DELETE", "/bucket/a", uploadId=upload).status == 204
    assert complete(api, upload, [one]).refusal == (404, "NoSuchUpload")
    assert not list(files.iterdir())

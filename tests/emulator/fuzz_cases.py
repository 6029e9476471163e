"""Valid requests of every kind, and the ways in which the fuzzer damages them."""

import base64
import copy
import gzip
import json
from dataclasses import dataclass, field
from urllib.parse import quote, urlencode

from tests.emulator.client import BUCKETS, OBJECTS, QUANTUM, UPLOAD, crc32c, md5, multipart_body

TEXTS = (
    "", " ", "a", "b", "0", "-1", "1", "1.5", "true", "null", "*", "/", "..", "../..", "%", "%FF",
    "%00", "\0", "\x7f", "\t", "\r\n", "\ud800", "\udcff", "é", "😀", "٣", "²", '"', "<&>", "{a,",
    "[z-a]", "**/*", "(", "a(b/c)", "gzip", "media", "multipart", "resumable", "bucket", "AAAAAA==",
    str(2**63 - 1), str(2**63), "9" * 5000, "x" * 1025, "x" * 9000, "0001-01-01T00:00:00+23:59",
    "9999-12-31T23:59:59-23:59", "Fri, 31 Dec 9999 23:59:59 -2359", "bytes=-0", "bytes 0--1/0",
    "bytes */*", f"bytes {QUANTUM}-*/*", "crc32c=", "md5=é", "multipart/mixed; boundary*=x''%FF",
    "multipart/mixed; boundary*0*=a; boundary*=b", "CgAAAAAAAAAB_w==",
)  # fmt: skip
VALUES = (None, True, False, 0, -1, 2**64, 1.5, float("inf"), [], [None], [[]], {}, {"a": {}})
PARAMETERS = (
    "alt", "name", "fields", "generation", "sourceGeneration", "ifGenerationMatch", "prefix",
    "ifGenerationNotMatch", "ifMetagenerationMatch", "ifSourceGenerationMatch", "delimiter",
    "matchGlob", "pageToken", "maxResults", "versions", "startOffset", "uploadType", "upload_id",
    "rewriteToken", "contentEncoding", "kmsKeyName", "uploadId", "partNumber", "marker", "delete",
    "uploads", "continuation-token", "userProject", "predefinedAcl", "projection",
)  # fmt: skip
HEADERS = (
    "Host", "Range", "Content-Range", "Content-Type", "Content-Encoding", "Content-MD5", "If-Match",
    "Accept-Encoding", "If-Modified-Since", "X-Goog-Hash", "X-Goog-Meta-", "X-Goog-Meta-K",
    "X-HTTP-Method-Override", "X-Upload-Content-Length", "X-Upload-Content-Type", "Cache-Control",
    "X-Goog-Gcs-Idempotency-Token", "x-goog-copy-source", "x-goog-custom-time", "Authorization",
    "X-Goog-Upload-Command", "X-Goog-Upload-Offset", "X-Goog-Upload-Protocol", "x-goog-acl",
)  # fmt: skip
METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")

OBJECT = {
    "contentType": "text/plain",
    "contentEncoding": "identity",
    "customTime": "2026-01-01T00:00:00Z",
    "storageClass": "STANDARD",
    "metadata": {"k": "v"},
    "temporaryHold": False,
    "retention": {"retainUntilTime": "2000-01-01T00:00:00Z"},
    "acl": [{"entity": "allUsers", "role": "READER"}],
}
BUCKET = {
    "location": "EU",
    "storageClass": "STANDARD",
    "versioning": {"enabled": True},
    "softDeletePolicy": {"retentionDurationSeconds": "0"},
    "retentionPolicy": {"retentionPeriod": 0},
    "hierarchicalNamespace": {"enabled": False},
    "defaultEventBasedHold": False,
}


@dataclass
class Case:
    method: str
    path: str
    query: dict = field(default_factory=dict)
    headers: dict = field(default_factory=dict)
    body: object = b""  # bytes, a JSON document, or a tuple of the parts of a multipart upload

    def payload(self):
        if isinstance(self.body, tuple):
            return multipart_body(*self.body)
        return self.body if isinstance(self.body, bytes) else json.dumps(self.body).encode()

    def to_http(self):
        body = self.payload()
        query = urlencode(self.query, errors="surrogatepass")
        headers = {"Host": "fuzz"} | self.headers | {"Content-Length": len(body)}
        lines = [f"{self.method} {self.path}?{query} HTTP/1.1"]
        lines += [f"{name}: {value}".replace("\r\n", " ") for name, value in headers.items()]
        return "\r\n".join([*lines, "", ""]).encode(errors="surrogatepass") + body


def valid_cases(session_id, multipart_id, etag, rewrite_token):
    a, data = f"{OBJECTS}/a", b"some data"
    upload = OBJECT | {"name": "new", "crc32c": crc32c(data), "md5Hash": md5(data)}
    sources = [{"name": "a", "generation": None}, {"name": "b", "objectPreconditions": {}}]
    compose = {"sourceObjects": sources, "destination": OBJECT, "deleteSourceObjects": True}
    batch = multipart_body(
        f"DELETE {a} HTTP/1.1\r\nAccept: */*\r\n\r\n".encode(),
        f'PATCH {OBJECTS}/b?fields=name HTTP/1.1\r\n\r\n{{"metadata": null}}'.encode(),
    )
    part = f"<Part><PartNumber>1</PartNumber><ETag>{etag}</ETag></Part>"
    manifest = f"<CompleteMultipartUpload>{part}</CompleteMultipartUpload>".encode()
    related = {"Content-Type": "multipart/related; boundary=edge"}
    session, parts = {"upload_id": session_id}, {"uploadId": multipart_id}
    last_chunk = f"bytes {QUANTUM}-{QUANTUM + 8}/{QUANTUM + 9}"
    rewrite = f"{OBJECTS}/large/rewriteTo/b/bucket/o/cold"
    fault = {"kind": "cut", "call": ["download"], "name": "*", "after": 1, "probability": 0.5}
    binding = {"role": "roles/a", "members": ["allUsers"], "condition": {"title": "t"}}
    config = {
        "topic": "projects/p/topics/t",
        "event_types": ["OBJECT_DELETE"],
        "custom_attributes": {"k": "v"},
    }
    finalize = {"X-Goog-Upload-Command": "upload, finalize", "X-Goog-Upload-Offset": str(QUANTUM)}
    return [
        Case("POST", f"{a}/acl", body=OBJECT["acl"][0]),
        Case("DELETE", f"{BUCKETS}/bucket/defaultObjectAcl/project-viewers-0"),
        Case("PUT", f"{BUCKETS}/bucket/iam", body={"version": 3, "bindings": [binding]}),
        Case("POST", f"{BUCKETS}/bucket/notificationConfigs", body=config),
        Case("POST", UPLOAD, headers={"X-Goog-Upload-Command": "start"}, body=upload),
        Case("POST", UPLOAD, session, finalize, data),
        Case("POST", "/bucket/a", headers={"x-goog-resumable": "start"}),
        Case("PUT", "/bucket/resumed", session, {"Content-Range": last_chunk}, data),
        Case("POST", "/bucket", headers=related, body=_form(data)),
        Case("GET", BUCKETS, {"project": "p", "maxResults": "1"}),
        Case("POST", BUCKETS, body=BUCKET | {"name": "other"}),
        Case("PATCH", f"{BUCKETS}/bucket", body=BUCKET),
        Case("DELETE", f"{BUCKETS}/other"),
        Case("GET", OBJECTS, {"delimiter": "/", "matchGlob": "{a,[b-d]*}", "maxResults": "2"}),
        Case("GET", a, {"fields": "name,metadata(k)"}),
        Case("GET", a, {"alt": "media"}, {"Range": "bytes=1-2"}),
        Case("GET", f"/download{OBJECTS}/packed"),
        Case("PATCH", a, body=OBJECT),
        Case("PUT", a, body=OBJECT),
        Case("DELETE", a),
        Case("POST", UPLOAD, {"name": "a"}, {"X-Goog-Hash": f"crc32c={crc32c(data)}"}, data),
        Case("POST", UPLOAD, {"uploadType": "multipart"}, related, (upload, data, upload)),
        Case("POST", UPLOAD, {"uploadType": "resumable"}, body=upload),
        Case("PUT", UPLOAD, session, {"Content-Range": last_chunk}, data),
        Case("PUT", UPLOAD, session, {"Content-Range": "bytes */*"}),
        Case("POST", f"{a}/compose", body=compose),
        Case("POST", f"{a}/copyTo/b/bucket/o/b", body=OBJECT),
        Case("POST", f"{a}/moveTo/o/b"),
        Case("POST", rewrite, {"rewriteToken": rewrite_token}),
        Case("POST", "/batch/storage/v1", headers=related, body=batch),
        Case("GET", "/bucket", {"list-type": "2", "max-keys": "1", "encoding-type": "url"}),
        Case("GET", "/bucket", {"marker": "a", "delimiter": "/", "max-keys": "1"}),
        Case("GET", "/bucket/a"),
        Case("PUT", "/bucket/a", headers={"Content-MD5": md5(data)}, body=data),
        Case("PUT", "/bucket/b", headers={"x-goog-copy-source": "bucket/a"}),
        Case(
            "POST",
            "/bucket",
            {"delete": ""},
            body=b"<Delete><Object><Key>a</Key></Object></Delete>",
        ),
        Case("POST", "/bucket/parts", {"uploads": ""}),
        Case("PUT", "/bucket/parts", parts | {"partNumber": "2"}, body=data),
        Case("POST", "/bucket/parts", parts, body=manifest),
        Case("POST", "/_internal/faults", body=fault),
        Case("PUT", "/_internal/config", body={"externalUrl": "http://a:1", "publicHost": "a.b"}),
    ]


def _form(data):
    conditions = [{"key": "a"}, ["starts-with", "$key", ""], ["content-length-range", 0, 99]]
    policy = json.dumps({"expiration": "2999-01-01T00:00:00Z", "conditions": conditions})
    fields = {b"key": b"a", b"policy": base64.b64encode(policy.encode()), b"file": data}
    part = b'--edge\r\nContent-Disposition: form-data; name="%s"\r\n\r\n%s\r\n'
    return b"".join(part % field for field in fields.items()) + b"--edge--"


def damaged(case, random):
    case = copy.deepcopy(case)
    for _ in range(random.choice([1, 1, 1, 2, 3])):
        random.choice(_DAMAGES)(case, random)
    return case


def _damage_method(case, random):
    case.method = random.choice(METHODS)


def _damage_path(case, random):
    segments = case.path.split("/")
    text = random.choice(TEXTS)
    is_raw = text.isprintable() and random.random() < 0.3
    escaped = text if is_raw else quote(text, safe="", errors="surrogatepass")
    segments[random.randrange(1, len(segments))] = escaped
    case.path = "/".join(segments)


def _damage_query(case, random):
    _damage_entry(case.query, PARAMETERS, random)


def _damage_headers(case, random):
    _damage_entry(case.headers, HEADERS, random)


def _damage_entry(entries, names, random):
    name = random.choice(list(entries) if entries and random.random() < 0.5 else names)
    entries[name] = _spliced(entries.get(name, ""), random.choice(TEXTS), random)


def _damage_document(case, random):
    document = random.choice(case.body[::2]) if isinstance(case.body, tuple) else case.body
    if not isinstance(document, dict):
        return _damage_bytes(case, random)
    while document:
        key = random.choice(list(document) if isinstance(document, dict) else range(len(document)))
        if not isinstance(document[key], dict | list) or random.random() < 0.3:
            value = copy.deepcopy(random.choice(random.choice([TEXTS, VALUES])))
            if isinstance(document, dict) and random.random() < 0.2:
                key = random.choice(TEXTS)
            document[key] = value
            break
        document = document[key]
    return None


def _damage_bytes(case, random):
    text = random.choice(TEXTS).encode(errors="surrogatepass")
    body = case.payload()
    cut = body[: random.randint(0, len(body))]
    case.body = random.choice([cut, _spliced(body, text, random), _spliced(body, b"\xff", random)])


def _compress(case, random):
    case.body = gzip.compress(case.payload(), mtime=0)
    case.headers["Content-Encoding"] = "gzip"


def _spliced(old, new, random):
    start = random.randint(0, len(old))
    return new if random.random() < 0.3 else old[:start] + new + old[start + random.randint(0, 3) :]


_DAMAGES = (
    *(_damage_method, _damage_path, _damage_bytes, _compress),
    *(_damage_query, _damage_headers, _damage_document) * 3,
)

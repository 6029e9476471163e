"""A bare HTTP client for the emulator. It neither retries nor tidies what a test sends."""

import base64
import hashlib
import http.client
import json
import socket
import ssl
import threading
from dataclasses import dataclass
from urllib.parse import quote, urlencode, urlsplit
from xml.etree import ElementTree

import google_crc32c

KIB = 1 << 10
MIB = 1 << 20
QUANTUM = 256 * KIB
BUCKETS = "/storage/v1/b"
OBJECTS = f"{BUCKETS}/bucket/o"
UPLOAD = f"/upload{OBJECTS}"


def crc32c(data):
    # Google's implementation, since the emulator uses another.
    return base64.b64encode(google_crc32c.value(data).to_bytes(4)).decode()


def md5(data):
    return base64.b64encode(hashlib.md5(data).digest()).decode()


def path_of(name, bucket="bucket"):
    return f"{BUCKETS}/{bucket}/o/{quote(name, safe='')}"


def multipart_body(*parts, newline=b"\r\n"):
    """Parts between the boundary "edge". A dict goes as JSON, and bytes as text/plain."""
    lines = []
    for part in parts:
        is_json = isinstance(part, dict)
        kind = b"application/json" if is_json else b"text/plain"
        lines += [b"--edge", b"Content-Type: " + kind, b""]
        lines.append(json.dumps(part).encode() if is_json else part)
    return newline.join([*lines, b"--edge--"])


@dataclass
class Response:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        assert self.status == 200, (self.status, self.body)
        return json.loads(self.body)

    @property
    def xml(self):
        assert self.status == 200, (self.status, self.body)
        return ElementTree.fromstring(self.body)

    @property
    def refusal(self):
        """The status, with the reason or code from an error body that has GCS's shape."""
        if self.body.startswith(b"<?xml"):
            error = ElementTree.fromstring(self.body)
            assert error.tag == "Error" and error.findtext("Message")
            return self.status, error.findtext("Code")
        error = json.loads(self.body)["error"]
        (detail,) = error["errors"]
        assert error["code"] == self.status and error["message"] and detail["domain"]
        return self.status, detail["reason"]


class Client:
    """Keeps one connection for each thread. Keyword arguments are query parameters."""

    def __init__(self, url, *, tls=None, timeout=30):
        self.url = url
        self._address = urlsplit(url)
        self._tls = tls
        self._timeout = timeout
        self._connections = {}

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for connection in self._connections.values():
            connection.close()

    @property
    def connection(self):
        thread = threading.current_thread()
        if thread not in self._connections:
            self._connections[thread] = self._connect()
        return self._connections[thread]

    def send(self, method, path, body=None, headers=None, **query):
        target = path.removeprefix(self.url) + (f"?{urlencode(query)}" if query else "")
        payload = json.dumps(body).encode() if isinstance(body, dict) else body
        try:
            self.connection.request(method, target, payload, headers or {})
            reply = self.connection.getresponse()
            return Response(reply.status, reply.headers, reply.read())
        except BaseException:
            self.connection.close()
            raise

    def raw_socket(self):
        return socket.create_connection((self._address.hostname, self._address.port), self._timeout)

    def upload(self, name, data, headers=None, **query):
        return self.send("POST", UPLOAD, data, headers, uploadType="media", name=name, **query)

    def upload_multipart(self, *parts, newline=b"\r\n", **query):
        headers = {"Content-Type": 'multipart/related; boundary="edge"'}
        body = multipart_body(*parts, newline=newline)
        return self.send("POST", UPLOAD, body, headers, uploadType="multipart", **query)

    def start_upload(self, resource, headers=None, **query):
        reply = self.send("POST", UPLOAD, resource, headers, uploadType="resumable", **query)
        assert reply.status == 200, reply.body
        return reply.headers["Location"].removeprefix(self.url)

    def chunk(self, session, span, data=b"", headers=None):
        return self.send("PUT", session, data, {"Content-Range": f"bytes {span}"} | (headers or {}))

    def download(self, name, headers=None, **query):
        return self.send("GET", f"/download{path_of(name)}", None, headers, alt="media", **query)

    def stat(self, name, **query):
        return self.send("GET", path_of(name), **query)

    def patch(self, name, resource, **query):
        return self.send("PATCH", path_of(name), resource, **query)

    def delete(self, name, **query):
        return self.send("DELETE", path_of(name), **query)

    def list(self, **query):
        return self.send("GET", OBJECTS, **query)

    def compose(self, name, sources, extra=None, **query):
        entries = [{"name": source} if isinstance(source, str) else source for source in sources]
        body = {"sourceObjects": entries} | (extra or {})
        return self.send("POST", f"{path_of(name)}/compose", body, **query)

    def copy(self, source, name, resource=None, verb="copyTo", bucket="bucket", **query):
        destination = path_of(name, bucket).removeprefix("/storage/v1")
        return self.send("POST", f"{path_of(source)}/{verb}{destination}", resource, **query)

    def move(self, source, name, **query):
        return self.send("POST", f"{path_of(source)}/moveTo/o/{quote(name, safe='')}", **query)

    def restore(self, name, **query):
        return self.send("POST", f"{path_of(name)}/restore", **query)

    def configure_bucket(self, **fields):
        return self.send("PATCH", f"{BUCKETS}/bucket", fields)

    def _connect(self):
        netloc = self._address.netloc
        if self._address.scheme == "http":
            return http.client.HTTPConnection(netloc, timeout=self._timeout)
        context = self._tls or ssl._create_unverified_context()
        return http.client.HTTPSConnection(netloc, timeout=self._timeout, context=context)

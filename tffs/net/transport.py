"""HTTP/1.1 over kept-alive connections, with bodies sent from and received into callers' memory."""

import base64
import http.client
import os
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Self
from urllib.parse import SplitResult, unquote, urlsplit

from tffs import errors
from tffs.net.connection import Connection
from tffs.net.retry import Transient
from tffs.runtime.counters import Counters
from tffs.runtime.fork import PerProcess
from tffs.runtime.workers import check_cancelled

Body = Sequence[bytes | bytearray | memoryview]

_CONNECT_PATIENCE = 3.0
_LINGER = 0.3  # With the clean-up's own wait, this must leave Ctrl-C under a second.
_MAX_IDLE_CONNECTIONS = 128
_MAX_IDLE_SECONDS = 60.0  # NATs silently drop quiet connections.
_MAX_DOCUMENT_BYTES = 64 << 20
_SMALL_BODY = 32 * 1024
_CA_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE")


class Reply:
    """A response whose body is still to be read. Leaving its `with` block frees the connection."""

    def __init__(
        self, transport: "Transport", url: str, connection: Connection, sent_whole: bool
    ) -> None:
        self._transport, self._url, self._connection = transport, url, connection
        self._response = http.client.HTTPResponse(connection)  # type: ignore[arg-type]
        self._response.begin()
        self._reusable = sent_whole and not self._response.will_close
        self._left = self._response.length
        self.status, self.headers = self._response.status, self._response.headers
        self.length = self._left
        self.received = 0

    def read_some(self, buffer: memoryview) -> int:
        """Receive at least one byte of the body, or return 0 at its end."""
        try:
            if self._left is None:
                count = self._response.readinto(buffer)
            elif self._left == 0:
                return 0
            else:
                # HTTPResponse.readinto waits for a full buffer, and forgets its count on an error.
                count = self._response.fp.readinto1(buffer[: self._left])
                if not count:
                    raise ConnectionError(f"the reply was cut {self._left} bytes short")
                self._left -= count
        except (OSError, http.client.HTTPException) as error:
            raise self._transport.failure(self._url, error, sent=True) from error
        self.received += count
        return count

    def read(self) -> bytearray:
        """The whole body, which is a document and so small."""
        body, scratch = bytearray(), memoryview(bytearray(min(self._left or 1 << 16, 1 << 20)))
        while count := self.read_some(scratch):
            check_cancelled()
            body += scratch[:count]
            if len(body) > _MAX_DOCUMENT_BYTES:
                raise errors.InternalError(self._url, "the server's reply is absurdly large")
        return body

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        drained = self._left == 0 or (self._left is None and self._response.isclosed())
        self._response.close()
        self._transport.take_back(self._connection, self._reusable and drained)


class Transport(PerProcess):
    """Requests to one endpoint. It follows no redirect, so a token never goes elsewhere."""

    def __init__(self, endpoint: str, counters: Counters) -> None:
        self.endpoint, self._counters = endpoint, counters
        self._origin = urlsplit(endpoint)
        self._secure = self._origin.scheme == "https"
        self._proxy = _proxy_for(self._origin)
        self._idle: list[tuple[Connection, float]] = []
        super().__init__()

    def _reset(self) -> None:
        for connection, _ in self._idle:
            connection.release()
        self._idle = []
        self._lock, self._context_lock = threading.Lock(), threading.Lock()
        self._context: ssl.SSLContext | None = None

    def close(self) -> None:
        while connection := self._take_idle():
            connection.close()

    def exchange(
        self,
        url: str,
        method: str,
        target: str,
        headers: Mapping[str, str],
        body: Body,
        patience: float,
        on_idle: Callable[[], None] | None = None,
    ) -> Reply:
        """Send one request about `url`, and wait for the reply's headers."""
        size = sum(map(len, body))
        head = self._request_head(url, method, target, headers, size)
        self._counters.add("requests")
        with self._translating(url, sent=False):
            connection = self._take_idle() or self._connect(patience)
        connection.patience, connection.on_idle = patience, on_idle
        try:
            with self._translating(url, sent=True):
                pieces = [b"".join([head, *body])] if size <= _SMALL_BODY else [head, *body]
                return self._send(url, connection, pieces, has_body=size > 0)
        except BaseException:
            connection.close()
            raise

    def _send(self, url: str, connection: Connection, pieces: Body, *, has_body: bool) -> Reply:
        try:
            for piece in pieces:
                connection.send(piece)
        except errors.StatusError:
            raise
        except OSError as error:
            # A server that refuses an upload may answer and stop reading.
            connection.patience = 0.1
            try:
                return Reply(self, url, connection, sent_whole=False)
            except (OSError, http.client.HTTPException):
                raise self.failure(url, error, sent=False) from error
        try:
            return Reply(self, url, connection, sent_whole=True)
        except errors.CancelledError:
            # The server has it all, and might store it after our clean-up has looked for it.
            if has_body:
                connection.linger(_LINGER)
            raise

    def _request_head(
        self, url: str, method: str, target: str, headers: Mapping[str, str], size: int
    ) -> bytes:
        lines = [f"{name}: {value}" for name, value in headers.items()]
        if method != "GET":
            lines.append(f"Content-Length: {size}")
        if self._proxy and not self._secure:
            target = f"http://{self._origin.netloc}{target}"
            lines += _proxy_authorization(self._proxy)
        lines = [f"{method} {target} HTTP/1.1", f"Host: {self._origin.netloc}", *lines]
        if not "".join(lines).isprintable():
            raise errors.InvalidArgumentError(url, "a token or header holds a control character")
        return "\r\n".join([*lines, "", ""]).encode()

    def _take_idle(self) -> Connection | None:
        while True:
            with self._lock:
                if not self._idle:
                    return None
                connection, since = self._idle.pop()
            if time.monotonic() - since < _MAX_IDLE_SECONDS and connection.is_usable():
                return connection
            connection.close()

    def take_back(self, connection: Connection, reusable: bool) -> None:
        connection.on_idle = None
        with self._lock:
            if reusable and len(self._idle) < _MAX_IDLE_CONNECTIONS:
                self._idle.append((connection, time.monotonic()))
                return
        connection.close()

    def _connect(self, patience: float) -> Connection:
        context = self._tls_context() if self._secure else None
        connection = Connection(*_address(self._proxy or self._origin), _CONNECT_PATIENCE)
        connection.patience = patience
        try:
            if context:
                if self._proxy:
                    self._tunnel(connection, self._proxy)
                connection.start_tls(context, _address(self._origin)[0])
        except BaseException:
            connection.close()
            raise
        return connection

    def _tunnel(self, connection: Connection, proxy: SplitResult) -> None:
        authority = self._origin.netloc + ("" if self._origin.port else ":443")
        lines = [f"CONNECT {authority} HTTP/1.1", f"Host: {authority}"]
        connection.send("\r\n".join([*lines, *_proxy_authorization(proxy), "", ""]).encode())
        with http.client.HTTPResponse(connection) as response:  # type: ignore[arg-type]
            response.begin()
            if response.status != 200:
                raise ConnectionError(f"the proxy answered HTTP {response.status}")

    def _tls_context(self) -> ssl.SSLContext:
        with self._context_lock:
            self._context = self._context or _make_tls_context()
            return self._context

    @contextmanager
    def _translating(self, url: str, *, sent: bool) -> Iterator[None]:
        try:
            yield
        except (OSError, http.client.HTTPException) as error:
            raise self.failure(url, error, sent=sent) from error.__cause__

    def failure(self, url: str, error: Exception, *, sent: bool) -> Exception:
        """What to raise for a socket's error. With `sent`, the server may have acted."""
        if isinstance(error, errors.StatusError):
            return error
        if isinstance(error, ssl.SSLCertVerificationError):
            return errors.FailedPreconditionError(
                url,
                f"{self.endpoint} has an untrusted certificate ({error.verify_message}); "
                "to trust a private authority, set REQUESTS_CA_BUNDLE or SSL_CERT_FILE",
            )
        kind: type[errors.StatusError] = errors.UnavailableError
        if isinstance(error, TimeoutError):
            kind = errors.DeadlineExceededError
        elif isinstance(error, socket.gaierror) and error.errno != socket.EAI_AGAIN:
            kind = errors.FailedPreconditionError
        # An HTTPException quotes what the peer sent, which might be our own request.
        cause = (error.strerror or error) if isinstance(error, OSError) else type(error).__name__
        via = f" through the proxy {self._proxy.hostname}" if self._proxy else ""
        return Transient(kind(url, f"no answer from {self.endpoint}{via}: {cause}"), in_doubt=sent)


def _address(url: SplitResult) -> tuple[str, int]:
    return url.hostname or "", url.port or (443 if url.scheme == "https" else 80)


def _proxy_for(origin: SplitResult) -> SplitResult | None:
    if not any(name.lower().endswith("_proxy") for name in os.environ):
        return None
    from requests.utils import get_environ_proxies, select_proxy  # Slow to import.

    proxy = select_proxy(origin.geturl(), get_environ_proxies(origin.geturl()))
    if not proxy:
        return None
    parts = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
    if parts.scheme != "http":
        raise errors.UnimplementedError(
            origin.geturl(), f"the proxy is {parts.scheme}://, and tffs speaks only to http:// ones"
        )
    return parts


def _proxy_authorization(proxy: SplitResult) -> list[str]:
    if proxy.username is None:
        return []
    secret = f"{unquote(proxy.username)}:{unquote(proxy.password or '')}"
    return [f"Proxy-Authorization: Basic {base64.b64encode(secret.encode()).decode()}"]


def _make_tls_context() -> ssl.SSLContext:
    """Trusts every bundle that the environment names, or else certifi's."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    bundles = {os.environ[name]: name for name in _CA_VARIABLES if os.environ.get(name)}
    if not bundles:
        import certifi

        bundles = {certifi.where(): "certifi"}
    if folder := os.environ.get("SSL_CERT_DIR"):
        context.load_verify_locations(capath=folder)
    for path, source in bundles.items():
        try:
            context.load_verify_locations(**{"capath" if os.path.isdir(path) else "cafile": path})
        except OSError as error:
            raise errors.FailedPreconditionError(
                path, f"cannot load the certificates that {source} names: {error.strerror}"
            ) from error
    return context

"""The emulator as a Python object."""

import atexit
import copy
import importlib.util
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from tffs_emulator.controls import Controls, checked_external_url, checked_token
from tffs_emulator.errors import ApiError
from tffs_emulator.faults import Fault
from tffs_emulator.profiles import Network
from tffs_emulator.request_log import RequestRecord

if TYPE_CHECKING:
    from tffs_emulator.direct import DirectAccess
    from tffs_emulator.wire.server import Server

_T = TypeVar("_T")
_Path = str | os.PathLike[str]

SCHEMES = ("http", "https", "both")


class Emulator:
    """A GCS server on a background thread. Use it in a `with` block, or call `start` and `stop`.

    Args:
        port: The port to listen on; 0 takes a free one.
        scheme: "http", "https", or "both" for HTTPS on `port` and HTTP on `port_http`.
        data: A folder whose subfolders are loaded as buckets.
        filesystem_root: A folder that keeps everything across restarts. Without it nothing is kept.
        profile: The network to imitate: "loopback", "cloud" or "stragglers".
        strict_limits: Answer 429 to a second write to one name within a second.
        token: A bearer token that every request must carry.
        md5: Whether uploads get an MD5 that nobody asked to have checked. It is most of their cost.
        external_url: The base of links in replies, in place of the request's Host.
        public_host: Requests to BUCKET.public_host are XML calls on that bucket.
        location: The location of a bucket that is created without one.
        cors_headers: Allow browsers of any origin, with these request headers beside the usual.
        cert_location: A PEM certificate for HTTPS, in place of a self-signed one.
        private_key_location: Its key, unless that is in the same file.
    """

    def __init__(
        self,
        *,
        port: int = 0,
        scheme: str = "http",
        data: _Path | None = None,
        filesystem_root: _Path | None = None,
        profile: str = "loopback",
        strict_limits: bool = False,
        token: str | None = None,
        md5: bool = True,
        host: str = "127.0.0.1",
        port_http: int = 0,
        external_url: str | None = None,
        public_host: str = "storage.googleapis.com",
        location: str = "US-CENTRAL1",
        cors_headers: Sequence[str] | None = None,
        cert_location: _Path | None = None,
        private_key_location: _Path | None = None,
    ) -> None:
        if scheme not in SCHEMES:
            raise ValueError(f"unknown scheme {scheme!r}; choose from {', '.join(SCHEMES)}")
        if not (0 <= port <= 65535 and 0 <= port_http <= 65535):
            raise ValueError("a port must be from 0 to 65535")
        if private_key_location and not cert_location:
            raise ValueError("a private key needs its certificate")
        self._controls = Controls(
            Network(profile),
            strict_limits=strict_limits,
            token=checked_token(token),
            md5=md5,
            data=_optional_path(data),
            external_url=checked_external_url(external_url),
            public_host=public_host,
            location=location,
            cors_headers=None if cors_headers is None else tuple(cors_headers),
        )
        self._host = host
        self._ports = {"https": port, "http": port_http} if scheme == "both" else {scheme: port}
        self._root = _optional_path(filesystem_root)
        self._certificate = _optional_path(cert_location), _optional_path(private_key_location)
        self._server: Server | None = None

    def start(self) -> Self:
        """Start serving. The emulator is ready when this returns."""
        if self._server:
            raise RuntimeError("the emulator is already running")
        _require("aiohttp")
        from tffs_emulator.wire.server import Listener, Server
        from tffs_emulator.wire.tls import server_context

        if "https" in self._ports and not self._certificate[0]:
            _require("cryptography")
        tls = server_context(*self._certificate) if "https" in self._ports else None
        listeners = [
            Listener(self._host, port, tls if scheme == "https" else None)
            for scheme, port in self._ports.items()
        ]
        self._server = Server(listeners, self._root, self._controls)
        atexit.register(self.stop)
        return self

    def stop(self) -> None:
        """Drop every connection and stop. Does nothing if stopped, or in a forked child."""
        if self._server and self._server.pid == os.getpid():
            server, self._server = self._server, None
            atexit.unregister(self.stop)
            server.stop()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.stop()

    @property
    def url(self) -> str:
        """Where it listens, such as http://127.0.0.1:4443. With scheme "both", the HTTPS URL."""
        return self.urls[0]

    @property
    def urls(self) -> list[str]:
        """One URL for each scheme served."""
        return list(self._running().urls)

    # These five go around faults, limits, the token and the request log.

    def create_bucket(self, name: str, **resource: Any) -> dict[str, Any]:
        """Create a bucket with these fields of the JSON API, and return its resource."""
        return self._call(lambda direct: direct.create_bucket(resource | {"name": name}))

    def put(
        self, bucket: str, name: str, data: bytes | bytearray | memoryview, **resource: Any
    ) -> dict[str, Any]:
        """Write an object with these fields of the JSON API, and return its resource."""
        view = memoryview(data)
        flat = view.cast("B") if view.c_contiguous and view.nbytes else view.tobytes()
        return self._call(lambda direct: direct.put(bucket, name, flat, resource))

    def get(self, bucket: str, name: str) -> bytes | None:
        """The bytes stored in the live object, or None if there is none."""
        return self._call(lambda direct: direct.get(bucket, name))

    def stat(self, bucket: str, name: str) -> dict[str, Any] | None:
        """The live object's resource, or None if there is none."""
        return self._call(lambda direct: direct.stat(bucket, name))

    def names(self, bucket: str) -> list[str]:
        """The names of the bucket's live objects, in order."""
        return self._call(lambda direct: direct.names(bucket))

    def inject(self, fault: Fault) -> None:
        """Add a fault. Of several that match a request, the oldest fires."""
        if not isinstance(fault, Fault):
            raise TypeError(f"expected a Fault, not {fault!r}")
        self._controls.faults.add(fault)

    @property
    def faults_fired(self) -> int:
        """How many times faults have fired since `clear_faults`."""
        return self._controls.faults.fired

    def clear_faults(self) -> None:
        """Remove the waiting faults and reset `faults_fired`."""
        self._controls.faults.clear()

    @property
    def requests(self) -> list[RequestRecord]:
        """A snapshot of the last 100,000 requests, in order of arrival."""
        return [copy.copy(record) for record in self._controls.requests.copy()]

    def clear_requests(self) -> None:
        """Empty the request log."""
        self._controls.requests.clear()

    @property
    def soft_deleted_bytes(self) -> int:
        """The bytes deleted or replaced so far that GCS's soft delete would keep and bill."""
        return self._controls.soft_deleted_bytes

    @property
    def strict_limits(self) -> bool:
        return self._controls.strict_limits

    @strict_limits.setter
    def strict_limits(self, value: bool) -> None:
        self._controls.strict_limits = value

    @property
    def token(self) -> str | None:
        return self._controls.token

    @token.setter
    def token(self, value: str | None) -> None:
        self._controls.token = checked_token(value)

    @property
    def profile(self) -> str:
        return self._controls.network.name

    @profile.setter
    def profile(self, name: str) -> None:
        self._controls.network.select(name)

    def _running(self) -> "Server":
        if not self._server:
            raise RuntimeError(
                "the emulator is not running; call start() or use it in a with block"
            )
        return self._server

    def _call(self, function: "Callable[[DirectAccess], _T]") -> _T:
        server = self._running()
        if server.pid != os.getpid():
            raise RuntimeError("a forked child can reach the emulator only through its URL")
        from tffs_emulator.direct import DirectAccess

        try:
            return server.call(
                lambda store: function(DirectAccess(store, self._controls, server.urls[0]))
            )
        except ApiError as error:
            raise ValueError(error.message) from None


def _optional_path(path: _Path | None) -> Path | None:
    return Path(path).absolute() if path else None


def _require(module: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise ModuleNotFoundError(
            f"the emulator needs {module}, which is not installed: pip install {module}",
            name=module,
        )

"""A socket whose every wait is bounded and can be cancelled."""

import errno
import fcntl
import io
import os
import select
import socket
import ssl
import termios
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from tffs.runtime.workers import TICK, check_cancelled

if TYPE_CHECKING:
    from tffs.net.bulk_tls import BulkReader

_SEND_STEP = 4 << 20


class Connection:
    """Serves one thread at a time. Failures are plain OSErrors."""

    def __init__(self, host: str, port: int, patience: float) -> None:
        self.patience = patience
        """Seconds without a byte moving, after which a wait raises TimeoutError."""
        self.on_idle: Callable[[], None] | None = None
        self._bulk: BulkReader | None = None
        # Bytes, because encoding a text host imports the IDNA tables.
        name = host.encode() if host.isascii() else host
        addresses = socket.getaddrinfo(name, port, type=socket.SOCK_STREAM)
        # One address of each family, so that a dead network costs two waits and not sixteen.
        candidates = list({address[0]: address for address in reversed(addresses)}.values())
        candidates.sort(key=addresses.index)
        for family, kind, protocol, _, address in candidates[:-1]:
            with suppress(OSError):
                self._connect(socket.socket(family, kind, protocol), address)
                return
            check_cancelled()
        family, kind, protocol, _, address = candidates[-1]
        self._connect(socket.socket(family, kind, protocol), address)

    def _connect(self, sock: socket.socket, address: Any) -> None:
        self._socket = sock
        try:
            sock.setblocking(False)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if (code := sock.connect_ex(address)) == errno.EINPROGRESS:
                self._wait(select.POLLOUT)
                code = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            if code:
                raise OSError(code, os.strerror(code))
        except BaseException:
            sock.close()
            raise

    def start_tls(self, context: ssl.SSLContext, host: str) -> None:
        from tffs.net import bulk_tls  # ctypes is slow to import.

        self._socket = secured = context.wrap_socket(
            self._socket, server_hostname=host, do_handshake_on_connect=False
        )
        while True:
            try:
                secured.do_handshake()
                break
            except ssl.SSLWantReadError:
                self._wait(select.POLLIN)
            except ssl.SSLWantWriteError:
                self._wait(select.POLLOUT)
        self._bulk = bulk_tls.attach(secured)

    def send(self, data: bytes | bytearray | memoryview) -> None:
        view = memoryview(data)
        while view:
            check_cancelled()
            try:
                view = view[self._socket.send(view[:_SEND_STEP]) :]
            except (BlockingIOError, ssl.SSLWantWriteError):
                self._wait(select.POLLOUT)
            except ssl.SSLWantReadError:
                self._wait(select.POLLIN)

    def receive_into(self, buffer: memoryview) -> int:
        """At least one byte, or 0 once the peer has closed."""
        while (count := self._receive_ready(buffer)) is None:
            self._wait(select.POLLIN)
        return count

    def _receive_ready(self, buffer: memoryview) -> int | None:
        if self._bulk:
            return self._bulk.receive_into(buffer)
        try:
            return self._socket.recv_into(buffer)
        except (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError):
            return None

    def _wait(self, event: int) -> None:
        poller = select.poll()
        poller.register(self._socket, event)
        deadline, unsent = time.monotonic() + self.patience, None
        while not poller.poll(TICK * 1000):
            check_cancelled()
            if self.on_idle:
                self.on_idle()
            # On a slow link the kernel is still sending long after it took the last byte.
            if unsent != (unsent := self._unsent()):
                deadline = time.monotonic() + self.patience
            if time.monotonic() > deadline:
                raise TimeoutError(f"nothing moved for {self.patience:g} s")

    def linger(self, seconds: float) -> None:
        """Wait, even though cancelled, until the peer answers or `seconds` have passed."""
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        poller.poll(seconds * 1000)

    def _unsent(self) -> bytes:
        try:
            return fcntl.ioctl(self._socket, termios.TIOCOUTQ, bytes(4))
        except OSError:
            return b""

    def is_usable(self) -> bool:
        """Whether an idle connection is still open, with no stray bytes."""
        try:
            return self._receive_ready(memoryview(bytearray(1))) is None
        except OSError:
            return False

    def makefile(self, mode: str) -> io.BufferedReader:
        """What `http.client.HTTPResponse` reads from."""
        return io.BufferedReader(_Incoming(self), 32 * 1024)

    def close(self) -> None:
        """Hang up, even if a forked child holds the descriptor too."""
        with suppress(OSError):
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)
        self.release()

    def release(self) -> None:
        """Give up this process's descriptor, and leave the connection to any other."""
        self._bulk = None
        self._socket.close()

    def __del__(self) -> None:
        if hasattr(self, "_socket"):
            self.release()


class _Incoming(io.RawIOBase):
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._connection.receive_into(buffer)

"""One client's connection, held to a network profile."""

import json
import random
import socket
import ssl
import threading
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

from tffs_emulator.profiles import Profile

MIB = 1 << 20


class _Line:
    """Carries `rate` bytes a second, first come, first served."""

    def __init__(self, rate: float) -> None:
        self._rate, self._busy_until, self._lock = rate, 0.0, threading.Lock()

    def arrival(self, size: int) -> float:
        if self._rate:
            with self._lock:
                start = max(self._busy_until, time.monotonic() - 0.005)  # Sleeps overrun.
                self._busy_until = start + size / self._rate
        return self._busy_until


class Link:
    """What all connections share."""

    def __init__(self, profile: Profile) -> None:
        self.profile = profile
        self.counts = Counter[str]()
        self._line, self._luck = _Line(profile.link_rate), random.Random(1)

    def pieces(self, size: int) -> Iterator[int]:
        """Cut a transfer up, and give each piece when the network would have carried it."""
        rate, step = self.profile.stream_rate, self.profile.burst
        own = _Line(rate / 20 if self._luck.random() < self.profile.straggler_share else rate)
        while piece := min(size, step if rate else 16 * MIB):
            due = max(own.arrival(piece), self._line.arrival(piece))
            if (early := due - time.monotonic()) > 0:
                time.sleep(early)
            yield piece
            size -= piece
            self.counts["bytes"] += piece


class Exchange:
    """Reads a request's head. EOFError: the client has gone."""

    def __init__(self, sock: socket.socket, incoming: Any, link: Link) -> None:
        self._socket, self._incoming, self._link = sock, incoming, link
        if not (first := incoming.readline()):
            raise EOFError
        self.method, target, _ = first.decode().split()
        self.path, _, query = target.partition("?")
        self.query = dict(parse_qsl(query, keep_blank_values=True))
        self.headers: dict[str, str] = {}
        while line := incoming.readline().decode().strip():
            name, _, value = line.partition(":")
            self.headers[name.lower()] = value.strip()
        self.unread = int(self.headers.get("content-length", 0))

    def read(self) -> bytes:
        size, self.unread = self.unread, 0
        return bytes(self._incoming.read(size))

    def read_line(self) -> bytes:
        line: bytes = self._incoming.readline(self.unread)
        self.unread -= len(line)
        return line

    def paced_body(self, size: int) -> Iterator[memoryview]:
        self.unread -= size
        scratch = memoryview(bytearray(min(size, MIB // 4)))
        for piece in self._link.pieces(size):
            while piece:
                if not (count := self._incoming.readinto(scratch[:piece])):
                    raise EOFError
                yield scratch[:count]
                piece -= count

    def reply(self, status: int, body: bytes = b"", headers: dict[str, Any] | None = None) -> None:
        self.read()
        fields = {"Content-Length": len(body)} | (headers or {})
        head = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
        body = b"" if self.method == "HEAD" else body
        self._socket.sendall(f"HTTP/1.1 {status} -\r\n{head}\r\n".encode() + body)

    def reply_json(self, document: object, status: int = 200) -> None:
        self.reply(status, json.dumps(document).encode(), {"Content-Type": "application/json"})

    def refuse(self, status: int, message: str) -> None:
        self.reply_json({"error": {"code": status, "message": message}}, status)

    def send_file(self, path: Path, start: int, size: int) -> None:
        with path.open("rb", buffering=0) as file:
            for piece in self._link.pieces(size):
                if isinstance(self._socket, ssl.SSLSocket):  # Its sendfile goes 8 KiB at a time.
                    file.seek(start)
                    for at in range(0, piece, MIB):
                        self._socket.sendall(file.read(min(piece - at, MIB)))
                else:
                    self._socket.sendfile(file, start, piece)
                start += piece

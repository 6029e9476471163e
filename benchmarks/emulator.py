"""The emulator's own speed and memory, each measured on a server in its own process.

python -m benchmarks.emulator [SCENARIO ...]
"""

import argparse
import base64
import contextlib
import functools
import http.client
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
from fastcrc import crc32
from tffs_emulator import Emulator

MIB = 1 << 20
BUCKET = "bucket"
OBJECTS = f"/storage/v1/b/{BUCKET}/o"
BLOCK = os.urandom(16 * MIB)
BOUNDARY = os.urandom(16).hex()


class Server:
    def __init__(self, url: str, pid: int | None = None) -> None:
        self.address = url.removeprefix("http://")
        self.process = psutil.Process(pid)
        self._local = threading.local()

    @property
    def connection(self) -> http.client.HTTPConnection:
        if not hasattr(self._local, "connection"):
            self._local.connection = http.client.HTTPConnection(self.address, timeout=120)
        return self._local.connection

    @property
    def cpu_seconds(self) -> float:
        return sum(self.process.cpu_times()[:2])

    def call(
        self,
        method: str,
        path: str,
        body: bytes | Iterable[bytes] | None = None,
        headers: dict[str, str] | None = None,
    ) -> Any:
        self.connection.request(method, path, body, headers or {})
        response = self.connection.getresponse()
        text = response.read()
        assert response.status < 300, text
        return json.loads(text) if text else None

    def upload(self, name: str, body: bytes | Iterable[bytes]) -> Any:
        return self.call("POST", f"/upload{OBJECTS}?uploadType=media&name={name}", body)

    def upload_part(self, name: str) -> Any:
        """Send one block as tffs sends the parts of a large file."""
        head = f'--{BOUNDARY}\r\n\r\n{{"name": "{name}"}}\r\n--{BOUNDARY}\r\n\r\n'
        body = [head.encode(), BLOCK, f"\r\n--{BOUNDARY}--".encode()]
        headers = {
            "Content-Type": f"multipart/related; boundary={BOUNDARY}",
            "Content-Length": str(sum(map(len, body))),
        }
        return self.call("POST", f"/upload{OBJECTS}?uploadType=multipart", body, headers)

    def create_empty(self, names: list[str]) -> None:
        """Make many objects by batches of copies, which is quicker than uploading each."""
        self.upload("empty", b"")
        head = f"--{BOUNDARY}\n\nPOST {OBJECTS}/empty/copyTo/b/{BUCKET}/o/"
        headers = {"Content-Type": f"multipart/mixed; boundary={BOUNDARY}"}
        for start in range(0, len(names), 100):
            calls = "".join(f"{head}{name}\n" for name in names[start : start + 100])
            self.connection.request("POST", "/batch/storage/v1", f"{calls}--{BOUNDARY}--", headers)
            replies = self.connection.getresponse().read()
            assert replies.count(b"HTTP/1.1 200") == calls.count(head), replies
        self.call("DELETE", f"{OBJECTS}/empty")

    def compose(self, name: str, sources: list[str]) -> Any:
        body = {"sourceObjects": [{"name": s} for s in sources], "deleteSourceObjects": True}
        return self.call("POST", f"{OBJECTS}/{name}/compose", json.dumps(body).encode())

    def download(self, name: str, start: int, stop: int) -> int:
        """Read a range through a small buffer, and return its CRC32C."""
        headers = {"Range": f"bytes={start}-{stop - 1}"}
        self.connection.request("GET", f"/download{OBJECTS}/{name}?alt=media", headers=headers)
        response = self.connection.getresponse()
        buffer = memoryview(bytearray(min(MIB, stop - start)))
        crc = total = 0
        while count := response.readinto(buffer):
            crc = crc32.iscsi(buffer[:count], crc)
            total += count
        assert total == stop - start
        return crc


@contextlib.contextmanager
def serve(*command: str) -> Iterator[Server]:
    arguments = [sys.executable, *command]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            yield Server(process.stdout.readline().strip(), process.pid)
        finally:
            process.terminate()


@contextlib.contextmanager
def emulator(*flags: str) -> Iterator[Server]:
    usual = ("--scheme=http", "--port=0", "--log-level=error")
    with serve("-m", "tffs_emulator", *usual, *flags) as server:
        server.call("POST", "/storage/v1/b?project=p", json.dumps({"name": BUCKET}).encode())
        yield server


def timed(function: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def median_ms(times: Iterable[float]) -> str:
    return f"{statistics.median(times) * 1000:.2f} ms"


def read_blocks(server: Server, count: int, streams: int) -> None:
    def read(index: int) -> int:
        return server.download("large", index * len(BLOCK), (index + 1) * len(BLOCK))

    with ThreadPoolExecutor(streams) as pool:
        assert set(pool.map(read, range(count))) == {crc32.iscsi(BLOCK)}


def startup(_: argparse.Namespace) -> None:
    times = []
    for _attempt in range(5):
        start = time.perf_counter()
        with emulator():
            times.append(time.perf_counter() - start)
    print(f"command started, to first bucket created: {median_ms(times)}")
    times = []
    for _attempt in range(6):
        start = time.perf_counter()
        with Emulator() as embedded:
            embedded.create_bucket(BUCKET)
            times.append(time.perf_counter() - start)
    print(f"Emulator(), likewise: {median_ms(times[:1])} at first, then {median_ms(times[1:])}")


def download(_: argparse.Namespace) -> None:
    count = 64
    size = count * len(BLOCK)
    with contextlib.ExitStack() as stack:
        servers = {"emulator": stack.enter_context(emulator())}
        servers["emulator"].upload("large", [BLOCK] * count)
        root = stack.enter_context(tempfile.TemporaryDirectory())
        Path(root, BUCKET).mkdir()
        with Path(root, BUCKET, "large").open("wb") as file:
            file.writelines([BLOCK] * count)
        servers["stand"] = stack.enter_context(serve("-m", "benchmarks.stand", root))
        expected = functools.reduce(lambda crc, _: crc32.iscsi(BLOCK, crc), range(count), 0)
        assert all(server.download("large", 0, size) == expected for server in servers.values())
        ways: dict[str, Callable[[Server], object]] = {
            "one request": lambda server: server.download("large", 0, size),
            "16 MiB ranges on 4 streams": lambda server: read_blocks(server, count, 4),
            "16 MiB ranges on 32 streams": lambda server: read_blocks(server, count, 32),
        }
        for way, read in ways.items():
            rounds = [{name: timed(read, s) for name, s in servers.items()} for _ in range(7)]
            rates = {n: size / statistics.median(r[n] for r in rounds) / 1e6 for n in servers}
            line = ", ".join(f"{name} {rate:.0f} MB/s" for name, rate in rates.items())
            ratio = f" ({rates['emulator'] / rates['stand']:.2f}x)"
            print(f"1 GiB, {way}: {line}{ratio}")


def upload(_: argparse.Namespace) -> None:
    names = [f"part{index}" for index in range(32)]
    size = len(names) * len(BLOCK)

    def write(server: Server) -> None:
        with ThreadPoolExecutor(len(names)) as pool:
            list(pool.map(server.upload_part, names))
        assert server.compose("whole", names)["size"] == str(size)

    for flags in (["--profile=cloud"], ["--profile=cloud", "--no-md5"], ["--no-md5"]):
        with emulator(*flags) as server:
            times = []
            before = server.cpu_seconds
            for _attempt in range(5):
                times.append(timed(write, server))
                server.call("DELETE", f"{OBJECTS}/whole")
            cpu = (server.cpu_seconds - before) / (len(times) * size / 1e9)
        rate = size / statistics.median(times) / 1e6
        print(f"32 x 16 MiB and compose, {' '.join(flags)}: {rate:.0f} MB/s, {cpu:.2f} CPU s/GB")


def requests(_: argparse.Namespace) -> None:
    with emulator() as server:
        calls: dict[str, Callable[[], object]] = {
            "4 KiB upload": lambda: server.upload("small", BLOCK[:4096]),
            "4 KiB download": lambda: server.download("small", 0, 4096),
            "stat": lambda: server.call("GET", f"{OBJECTS}/small"),
        }
        for label, call in calls.items():
            before = server.cpu_seconds
            latency = median_ms([timed(call) for _ in range(2000)])
            print(f"{label}: {latency}, {(server.cpu_seconds - before) / 2:.2f} ms of server CPU")


def listing(_: argparse.Namespace) -> None:
    queries = {
        "1,000 items": "",
        "10 items by prefix": "prefix=d3/00001",
        "10 folders": "delimiter=/",
    }
    with emulator() as small, emulator() as large:
        servers = {1_000: small, 100_000: large}
        for count, server in servers.items():
            server.create_empty([f"d{index % 10}%2F{index // 10:06}" for index in range(count)])
        for label, query in queries.items():
            path = f"{OBJECTS}?{query}"
            rounds = [
                {n: timed(s.call, "GET", path) for n, s in servers.items()} for _ in range(31)
            ]
            costs = (f"{median_ms(r[n] for r in rounds)} among {n:,}" for n in servers)
            print(f"page of {label}: {', '.join(costs)}")


def append(_: argparse.Namespace) -> None:
    for size in (1024, 300 * 1024):
        with emulator() as server:
            piece = BLOCK[:size]

            def add(name: str, server: Server = server, piece: bytes = piece) -> float:
                server.upload("piece", piece)
                return timed(server.compose, name, [name, "piece"])

            server.upload("log", b"")
            server.upload("new", b"")
            for _attempt in range(1900):
                add("log")
            # In turns with a new object's, so that both meet the same load.
            first, last = zip(*((add("new"), add("log")) for _ in range(100)), strict=True)
            total = size * 2000
            server.upload("plain", [piece] * 2000)
            assert server.download("log", 0, total) == server.download("plain", 0, total)
            reads = [
                [timed(server.download, n, 0, total) for n in ("log", "plain")] for _ in range(5)
            ]
            log, plain = map(median_ms, zip(*reads, strict=True))
        print(
            f"2,000 appends of {size // 1024} KiB: compose {median_ms(first)} in the first "
            f"100, {median_ms(last)} in the last; read {log}, uploaded whole {plain}"
        )


def memory(_: argparse.Namespace) -> None:
    count = 128
    with emulator() as server, ThreadPoolExecutor(1) as pool:

        def round_trip() -> None:
            stored = base64.b64decode(server.upload("large", [BLOCK] * count)["crc32c"])
            assert server.download("large", 0, count * len(BLOCK)) == int.from_bytes(stored)

        job, peak = pool.submit(round_trip), 0
        while not job.done():
            peak = max(peak, server.process.memory_info().rss)
            time.sleep(0.005)
        job.result()
    print(f"2 GiB up and down: peak resident memory {peak / 1e6:.0f} MB")


def connections(_: argparse.Namespace) -> None:
    count = 256
    barrier = threading.Barrier(count, timeout=60)
    with emulator() as server, ThreadPoolExecutor(count) as pool:

        def visit(index: int) -> bool:
            server.connection.connect()
            barrier.wait()
            server.upload(str(index), BLOCK[:MIB])
            return server.download(str(index), 0, MIB) == crc32.iscsi(BLOCK[:MIB])

        start = time.perf_counter()
        served = sum(pool.map(visit, range(count)))
    print(
        f"{served} of {count} connections, 1 MiB up and down: {time.perf_counter() - start:.2f} s"
    )


def main() -> None:
    scenarios = (startup, download, upload, requests, listing, append, memory, connections)
    by_name = {scenario.__name__: scenario for scenario in scenarios}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO", help=", ".join(by_name))
    options = parser.parse_args()
    if unknown := set(options.scenarios) - set(by_name):
        parser.error(f"no scenario {min(unknown)!r}; choose from {', '.join(by_name)}")
    for name in options.scenarios or by_name:
        by_name[name](options)


if __name__ == "__main__":
    main()

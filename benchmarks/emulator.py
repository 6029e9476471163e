"""The emulator's own speed and memory, each measured on a server in its own process.

    python -m benchmarks.emulator [--stand PATH] [SCENARIO ...]

With --stand, downloads are also timed on that server, which is run as `python PATH ROOT`, prints
its URL and serves ROOT's folders as buckets.
"""

import argparse
import contextlib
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

MIB = 1 << 20
BUCKET = "bench"
OBJECTS = f"/storage/v1/b/{BUCKET}/o"
BLOCK = os.urandom(16 * MIB)


class Server:
    def __init__(self, process: subprocess.Popen[str]) -> None:
        assert process.stdout
        self.address = process.stdout.readline().strip().removeprefix("http://")
        self.process = psutil.Process(process.pid)
        self._local = threading.local()

    @property
    def connection(self) -> http.client.HTTPConnection:
        if not hasattr(self._local, "connection"):
            self._local.connection = http.client.HTTPConnection(self.address, timeout=120)
        return self._local.connection

    @property
    def cpu_seconds(self) -> float:
        return sum(self.process.cpu_times()[:2])

    def call(self, method: str, path: str, body: bytes | Iterable[bytes] | None = None) -> Any:
        self.connection.request(method, path, body)
        response = self.connection.getresponse()
        text = response.read()
        assert response.status < 300, text
        return json.loads(text) if text else None

    def upload(self, name: str, body: bytes | Iterable[bytes]) -> Any:
        return self.call("POST", f"/upload{OBJECTS}?uploadType=media&name={name}", body)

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
            yield Server(process)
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


def download(options: argparse.Namespace) -> None:
    count = 64
    size = count * len(BLOCK)
    with contextlib.ExitStack() as stack:
        servers = {"emulator": stack.enter_context(emulator())}
        servers["emulator"].upload("large", [BLOCK] * count)
        if options.stand:
            root = stack.enter_context(tempfile.TemporaryDirectory())
            Path(root, BUCKET).mkdir()
            with Path(root, BUCKET, "large").open("wb") as file:
                file.writelines([BLOCK] * count)
            servers["stand"] = stack.enter_context(serve(options.stand, root))
        ways: dict[str, Callable[[Server], object]] = {
            "one request": lambda server: server.download("large", 0, size),
            "16 MiB ranges on 4 streams": lambda server: read_blocks(server, count, 4),
            "16 MiB ranges on 32 streams": lambda server: read_blocks(server, count, 32),
        }
        for way, read in ways.items():
            rounds = [{name: timed(read, s) for name, s in servers.items()} for _ in range(7)]
            rates = {n: size / statistics.median(r[n] for r in rounds) / 1e6 for n in servers}
            line = ", ".join(f"{name} {rate:.0f} MB/s" for name, rate in rates.items())
            ratio = f" ({rates['emulator'] / rates['stand']:.2f}x)" if options.stand else ""
            print(f"1 GiB, {way}: {line}{ratio}")


def upload(_: argparse.Namespace) -> None:
    names = [f"part{index}" for index in range(32)]
    size = len(names) * len(BLOCK)

    def write(server: Server) -> None:
        with ThreadPoolExecutor(len(names)) as pool:
            list(pool.map(server.upload, names, [BLOCK] * len(names)))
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
            for index in range(count):
                server.upload(f"d{index % 10}/{index // 10:06}", b"")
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
            piece, times = BLOCK[:size], []
            server.upload("log", b"")
            for _attempt in range(2000):
                server.upload("piece", piece)
                times.append(timed(server.compose, "log", ["log", "piece"]))
            total = size * len(times)
            server.upload("plain", [piece] * len(times))
            assert server.download("log", 0, total) == server.download("plain", 0, total)
            log, plain = (
                median_ms(timed(server.download, name, 0, total) for _ in range(5))
                for name in ("log", "plain")
            )
        print(
            f"2,000 appends of {size // 1024} KiB: compose {median_ms(times[:100])} in the first "
            f"100, {median_ms(times[-100:])} in the last; read {log}, uploaded whole {plain}"
        )


def memory(_: argparse.Namespace) -> None:
    count = 128
    with emulator() as server, ThreadPoolExecutor(1) as pool:

        def round_trip() -> None:
            server.upload("large", [BLOCK] * count)
            server.download("large", 0, count * len(BLOCK))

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
    parser.add_argument("--stand", help="the server to compare downloads with")
    options = parser.parse_args()
    if unknown := set(options.scenarios) - set(by_name):
        parser.error(f"no scenario {min(unknown)!r}; choose from {', '.join(by_name)}")
    for name in options.scenarios or by_name:
        by_name[name](options)


if __name__ == "__main__":
    main()

"""A crowd of appenders on one object, with the write limit on and a tenth of the replies lost.

python -m benchmarks.appends [--writers 64] [--seconds 20]

The object takes one commit a second and each writer needs a last one, so closing alone takes a
second for each writer. No peer can append to an ordinary bucket.
"""

import argparse
import multiprocessing
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

from tffs_emulator import Emulator, Fault

import tffs
from benchmarks.harness import verdict

PROCESSES = 8


def write(endpoint: str, seconds: int, writer: int) -> None:
    options = tffs.Options(endpoint_url=endpoint, token="anon")
    with tffs.open("gs://bucket/log", "a", storage_options=options) as log:
        for number in range(seconds):
            log.write(f"{writer} {number}\n")
            log.flush()
            time.sleep(1)


def count_failures(endpoint: str, seconds: int, writers: range) -> int:
    with ThreadPoolExecutor(len(writers) or 1) as pool:
        runs = [pool.submit(write, endpoint, seconds, writer) for writer in writers]
    return sum(run.exception() is not None for run in runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--writers", type=int, default=64)
    parser.add_argument("--seconds", type=int, default=20)
    given = parser.parse_args()
    shares = [range(first, given.writers, PROCESSES) for first in range(PROCESSES)]
    spawn = multiprocessing.get_context("spawn")
    with Emulator() as gcs, ProcessPoolExecutor(PROCESSES, spawn) as pool:
        gcs.create_bucket("bucket")
        gcs.strict_limits = True
        gcs.inject(Fault("lost_reply", times=None, probability=0.1))
        began = time.monotonic()
        failures = sum(pool.map(partial(count_failures, gcs.url, given.seconds), shares))
        seconds, requests = time.monotonic() - began, gcs.requests
        stored = Counter((gcs.get("bucket", "log") or b"").decode().splitlines())
        commits = (gcs.stat("bucket", "log") or {}).get("componentCount", 1)
        litter = len(gcs.names("bucket")) - 1
    wanted = Counter(f"{it} {n}" for it in range(given.writers) for n in range(given.seconds))
    print(f"{given.writers} writers, {wanted.total()} records, {commits} commits, {seconds:.0f} s")
    print(f"  requests: {dict(Counter(request.call for request in requests))}")
    verdict("writers that failed", failures, 0)
    verdict("records lost or doubled", (wanted - stored).total() + (stored - wanted).total(), 0)
    verdict("temporaries left", litter, 0)
    verdict("requests a commit", len(requests) / commits, 30)


if __name__ == "__main__":
    main()

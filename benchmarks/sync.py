"""`tffs rsync` beside rclone, up and down over `cloud`, each timed as a whole command.

python -m benchmarks.sync [small] [large]

rclone must be on the PATH (conda-forge has it). It gets 64 transfers and 16 streams a file,
since its defaults of 4 and 4 take minutes on the small files.
"""

import filecmp
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

from benchmarks.harness import MIB, client_environment, emulator, run_rows, touch_free_memory

RUNS = int(os.environ.get("BENCH_RUNS", "1"))


def tffs_command(server: str, source: str, target: str) -> list[str]:
    return [sys.executable, "-m", "tffs", "rsync", "-r", source, target]


def rclone_command(server: str, source: str, target: str) -> list[str]:
    return [
        *("rclone", "sync", *(url.replace("gs://", ":gcs:") for url in (source, target))),
        *("--config", os.devnull, "--gcs-anonymous", "--gcs-endpoint", f"{server}/storage/v1/"),
        *("--gcs-no-check-bucket", "--gcs-bucket-policy-only", "--fast-list", "--checksum"),
        *("--transfers", "64", "--checkers", "64", "--multi-thread-streams", "16"),
    ]


CONTENDERS = {"tffs": tffs_command, "rclone": rclone_command}


def _seconds(command: list[str], server: str) -> float:
    os.sync()  # Or this run would pay for the writes of the one before.
    touch_free_memory()
    began = time.perf_counter()
    environment = os.environ | client_environment(server)
    subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - began


def _compare(title: str, scratch: Path, count: int, size: int) -> None:
    if not shutil.which("rclone"):
        sys.exit("rclone is not on the PATH")
    source, back = scratch / "source", scratch / "back"
    names = [f"{number % 100}/{number}" for number in range(count)]
    for name in names:
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_bytes(os.urandom(size))
    remote = "gs://bucket/tree"
    jobs = {"up": (str(source), remote), "up again": (str(source), remote)}
    jobs |= {"down": (remote, str(back)), "down again": (remote, str(back))}
    times = defaultdict(list)
    for _ in range(RUNS):
        for name, command in CONTENDERS.items():
            with emulator("cloud") as server:
                _seconds(command(server, str(source / "0"), "gs://bucket/warm"), server)
                for job, ends in jobs.items():
                    times[job, name].append(_seconds(command(server, *ends), server))
            assert filecmp.cmpfiles(source, back, names, shallow=False)[0] == names
            shutil.rmtree(back)
    print(f"\n| {title} | tffs | rclone | tffs / rclone |\n|---|---|---|---|")
    for job in jobs:
        ours, theirs = (statistics.median(times[job, name]) for name in CONTENDERS)
        print(f"| {job} | {ours:.2f} s | {theirs:.2f} s | {ours / theirs:.2f} |", flush=True)


def small(scratch: Path) -> None:
    _compare("10,000 files of 4 KiB", scratch, 10_000, 4096)


def large(scratch: Path) -> None:
    _compare("4 files of 256 MiB", scratch, 4, 256 * MIB)


if __name__ == "__main__":
    run_rows(small, large)

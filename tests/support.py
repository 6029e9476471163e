"""Small tools that several test modules use."""

import random
import subprocess
import sys
import textwrap
import time

KIB, MIB = 1 << 10, 1 << 20

ODD_NAMES = [
    *("a b", "a+b", "a%20b", "100%", "a#1", "a?b=c", "a[1]", "a1", "star*", "a&b;c", "a\\b"),
    *("naïve-日本語", "שלום", "🙂", " padded ", 'quo"te', "a::b", "-rf", "tab\there"),
]


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def eventually(condition, seconds=20):
    """Wait for something that another thread or process does."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def start_python(code, *arguments, **options):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, text=True, **pipes | options)


def run_python(code, *arguments, **options):
    """What the program printed. It must succeed."""
    process = start_python(code, *arguments, **options)
    try:
        printed, complaints = process.communicate(timeout=200)
    finally:
        process.kill()
    assert process.returncode == 0, complaints
    return printed


def calls(gcs, *names):
    return [request for request in gcs.requests if request.call in names]


def downloaded(gcs):
    return sum(request.bytes_out for request in calls(gcs, "download"))

"""The emulator as a command, in a process of its own."""

import contextlib
import os
import subprocess
import sys
import time

from tests.emulator.client import Client

COMMAND = (sys.executable, "-m", "tffs_emulator")
FREE_HTTP = ("--scheme", "http", "--port", "0")


@contextlib.contextmanager
def running(*flags, command=COMMAND, env=None, stderr=subprocess.PIPE):
    """Yield the process, and a client for the first URL that it prints."""
    with subprocess.Popen(
        [*command, *map(str, flags)],
        stdout=subprocess.PIPE,
        stderr=stderr,
        text=True,
        env=os.environ | (env or {}),
    ) as process:
        try:
            url = process.stdout.readline().strip()
            assert url, process.stderr and process.stderr.read()
            with Client(url) as client:
                yield process, client
        finally:
            process.terminate()


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)

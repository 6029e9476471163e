"""What a thin line is asked for, and what a load costs in the GIL, which limits a large host.

python -m benchmarks.networks [thin] [gil]
"""

import os
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.harness import (
    MIB,
    Clock,
    client_environment,
    compare,
    reading_server,
    run_rows,
    served,
    touch_free_memory,
    trusting_server,
    verdict,
)
from benchmarks.load import URL, prepare

_SAMPLES_A_SECOND = 500
_LOAD = f"import sys, tffs; tffs.load; print(flush=True); input(); tffs.load({URL!r})"


def _pulled() -> float:
    return round(served(os.environ["STORAGE_EMULATOR_HOST"])["bytes"] / 1e6, 1)


def first_tensor(clock: Clock) -> float:
    import tffs

    _pulled()
    with clock:
        tensors = tffs.open_checkpoint("gs://bucket/even.safetensors").stream()
        next(tensors)
    return _pulled()


def first_bytes(clock: Clock) -> float:
    import tffs

    _pulled()
    with clock, tffs.open("gs://bucket/even.safetensors") as file:
        for _ in range(10):
            file.read(1_000_000)
    time.sleep(0.5)  # For what was on its way.
    return _pulled()


def eight_loads(clock: Clock) -> str:
    code = (
        "import fsspec, tffs; tffs.load('gs://bucket/even.safetensors', names='00*');"
        "print(fsspec.filesystem('tffs').stats()['retries'])"
    )
    with clock:
        command = [sys.executable, "-c", code]
        loads = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(8)]
        retries = sum(int(load.communicate()[0]) for load in loads)
    return f"{retries} retries, {_pulled()} MB"


def thin(scratch: Path) -> None:
    import numpy as np
    from safetensors.numpy import save_file

    (scratch / "bucket").mkdir()
    tensors = {f"{number:03}": np.ones(2 * MIB, np.uint8) for number in range(200)}
    save_file(tensors, scratch / "bucket" / "even.safetensors")
    rows = {"stream(): the first tensor of 2 MiB": first_tensor, "read 10 MB": first_bytes}
    with reading_server(scratch, "thin") as url:
        stream, read = compare("thin, with the MB pulled", rows, url, runs=3).values()
        verdict("MB pulled for the first tensor", stream.extra, 10)
        verdict("MB pulled to read 10", read.extra, 20)
        compare("eight processes on that line", {"20 MiB each": eight_loads}, url, runs=1)


def _gil_seconds(environment: dict[str, str], scratch: Path) -> float:
    """By sampling which thread holds it, from outside the process."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", _LOAD], env=environment, **pipes) as load:
        load.stdout.readline()
        touch_free_memory()
        spy = [Path(sys.executable).with_name("py-spy"), "record", "--gil", "--nonblocking"]
        spy += ["--rate", _SAMPLES_A_SECOND, "--format", "raw", "--output", scratch / "samples"]
        with subprocess.Popen([*map(str, spy), "--pid", str(load.pid)], **pipes) as sampler:
            sampler.stdout.readline()
            load.communicate(b"\n")
            sampler.communicate()
    assert load.returncode == sampler.returncode == 0
    stacks = (scratch / "samples").read_text().splitlines()
    return sum(int(line.rpartition(" ")[2]) for line in stacks) / _SAMPLES_A_SECOND


def gil(scratch: Path) -> None:
    prepare(scratch)
    gigabytes = sum(path.stat().st_size for path in (scratch / "bucket").iterdir()) / 1e9
    print("\nseconds for which the GIL is held, per GB loaded")
    for profile in ("cloud", "trickle"):
        with reading_server(scratch, profile) as plain, trusting_server(scratch, profile) as tls:
            for title, (url, trust) in {profile: (plain, {}), f"{profile} with TLS": tls}.items():
                environment = {**os.environ, **client_environment(url), **trust}
                seconds = sorted(_gil_seconds(environment, scratch) for _ in range(3))[1]
                print(f"  {title:30} {seconds / gigabytes:7.3f}", flush=True)


if __name__ == "__main__":
    run_rows(thin, gil)

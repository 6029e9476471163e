"""What the workers write. Every byte follows from a name and a number, so anyone can check it."""

import random

import numpy as np

from tests.support import KIB, MIB, noise

LOG = "gs://bucket/log"


def blob_url(slot):
    return f"gs://bucket/blobs/{slot}"


def run_url(slot):
    return f"gs://bucket/runs/{slot}"


def record(writer, number):
    label = f"{writer} {number}"
    return f"{label}\n".encode() + noise(random.Random(label).randrange(4 * KIB), label)


def count_records(stream):
    """How many records each writer has in a log, where each must be whole, in order and once."""
    counts = {}
    while line := stream.readline():
        writer, number = line.decode().split()
        wanted = counts.get(writer, 0)
        assert int(number) == wanted, f"{writer} has record {number} where {wanted} belongs"
        whole = record(writer, wanted)
        assert line + stream.read(len(whole) - len(line)) == whole, f"{line!r} is garbled"
        counts[writer] = wanted + 1
    return counts


def blob(version):
    # Every fifth is too large for one request, and goes up in parts.
    size = 20 * MIB if version % 5 == 4 else random.Random(version).randrange(MIB)
    return f"{version}\n".encode() + noise(64 * KIB, version) * (size // (64 * KIB))


def version_of(data):
    version = int(data[:32].partition(b"\n")[0])
    assert data == blob(version), f"version {version} of a blob is garbled"
    return version


def state(step):
    values = np.random.default_rng(step).random((8, 1 << 15))
    return {"step": step, "layers": list(values)}


def step_of(found):
    step = found["step"]
    assert np.array_equal(found["layers"], state(step)["layers"]), f"step {step} is garbled"
    return step

"""Store a checkpoint in an emulated bucket, load it back, verify it and print the rate.

python examples/demo.py [CHECKPOINT]

CHECKPOINT is a path or URL of your own, in any format that tffs reads. It must fit in memory.
"""

import os
import sys
import time

import ml_dtypes
import numpy as np
from tffs_emulator import Emulator

import tffs

FOLDER = "gs://demo/model/"
SHARD_SIZE = "256MB"


def make_weights() -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    return {
        f"layers.{layer}.weight": random.random((4096, 2048), np.float32).astype(ml_dtypes.bfloat16)
        for layer in range(24)
    }


def read_weights(url: str) -> dict[str, np.ndarray]:
    weights = tffs.load(url)
    for name in [name for name, array in weights.items() if array.dtype in (object, np.complex128)]:
        print(f"left out {name!r}: safetensors has no type for it")
        del weights[name]
    return weights


def is_same(found: np.ndarray, wanted: np.ndarray) -> bool:
    same_layout = (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
    return same_layout and found.tobytes() == wanted.tobytes()


def report(action: str, size: int, began: float) -> None:
    seconds = time.perf_counter() - began
    print(f"{action} {size / 1e6:,.1f} MB in {seconds:.2f} s: {size / 1e6 / seconds:,.0f} MB/s")


def main(source: str) -> None:
    weights = read_weights(os.path.expanduser(source)) if source else make_weights()
    size = sum(array.nbytes for array in weights.values())
    with Emulator(md5=False) as gcs:
        gcs.create_bucket("demo")
        options = {"endpoint_url": gcs.url, "token": "anon"}
        print(f"{len(weights):,} tensors, to {FOLDER} on the emulator at {gcs.url}")

        began = time.perf_counter()
        tffs.save(FOLDER, weights, max_shard_size=SHARD_SIZE, storage_options=options)
        report("stored", size, began)

        began = time.perf_counter()
        loaded = tffs.load(FOLDER, storage_options=options)
        report("loaded", size, began)

    if loaded.keys() != weights.keys() or not all(is_same(loaded[n], weights[n]) for n in weights):
        sys.exit("Error: what was loaded differs from what was stored")
    print("verified: every tensor is bit for bit what was stored")


if __name__ == "__main__":
    try:
        main(sys.argv[1] if sys.argv[1:] else "")
    except OSError as error:
        sys.exit(f"Error: {error}")

"""Writing a TensorFlow V2 bundle."""

from collections.abc import Sequence
from contextlib import closing, suppress
from typing import Any

import numpy as np

from tffs.checkpoints.arrays.dtypes import STRING
from tffs.checkpoints.arrays.memory import ALIGNMENT
from tffs.checkpoints.arrays.supply import Outgoing, Supply, into_shards, write_value
from tffs.checkpoints.formats.tensorflow.blocks import MAX_KEY
from tffs.checkpoints.formats.tensorflow.bundle import Stored, build_index, data_url, encode_strings
from tffs.checkpoints.names import quoted
from tffs.core.backend import ABSENT, Backend, WritableFile, WriteOptions, find_stat
from tffs.errors import AlreadyExistsError, InvalidArgumentError, StatusError
from tffs.runtime.workers import run_each

_SHARDS_AT_ONCE = 4


def write_bundle(backend: Backend, url: str, supply: Supply, max_shard_size: float) -> None:
    """The index goes last, since its presence is what makes a bundle complete."""
    prefix = url.removesuffix(".index")
    for name, dtype, _ in supply.tensors:
        if not dtype.tensorflow:
            cause = f"TensorFlow has no {dtype.name} type"
        elif not name or name.startswith("\0") or len(name.encode()) > MAX_KEY:
            cause = f"a bundle's names have 1 to {MAX_KEY} bytes and do not start with NUL"
        else:
            continue
        raise InvalidArgumentError(url, f"cannot save {quoted(name)}: {cause}")

    shards = into_shards(supply.tensors, max_shard_size)
    urls = [data_url(prefix, number, len(shards)) for number in range(len(shards))]
    # A killed save may have left shards. Naming their versions spares those of a rival save.
    leftovers = run_each(lambda shard_url: find_stat(backend, shard_url), urls)
    if find_stat(backend, prefix + ".index"):
        raise AlreadyExistsError(
            prefix + ".index",
            "a bundle's files have fixed names, so it cannot be replaced safely; use a new prefix",
        )
    backend.ensure_parent(prefix)
    written = []

    def write_shard(number: int) -> dict[str, Stored]:
        leftover = leftovers[number]
        options = WriteOptions(if_version=leftover.version if leftover else ABSENT)
        with backend.open_writable(urls[number], options) as writer:
            stored = _write_tensors(writer, supply, shards[number], number)
        written.append(urls[number])
        return stored

    try:
        limit = _SHARDS_AT_ONCE if supply.is_in_memory else 1
        parts = run_each(write_shard, range(len(shards)), limit)
    except BaseException:
        with suppress(StatusError):
            run_each(backend.delete_file, written)
        raise
    entries = {name: stored for part in parts for name, stored in part.items()}
    with backend.open_writable(prefix + ".index", WriteOptions(if_version=ABSENT)) as writer:
        writer.write(build_index(entries, len(shards)))


def _write_tensors(
    writer: WritableFile, supply: Supply, tensors: Sequence[Outgoing], shard: int
) -> dict[str, Stored]:
    stored = {}
    with closing(supply.values(tensors)) as values:
        for tensor in tensors:
            writer.write(bytes(-writer.tell() % ALIGNMENT))
            start = writer.tell()
            if tensor.dtype is STRING:
                checksum = _write_strings(writer, next(values))
            else:
                checksum = write_value(writer, tensor, next(values), lasting=supply.is_in_memory)
            size = writer.tell() - start
            stored[tensor.name] = Stored(tensor.dtype, tensor.shape, shard, start, size, checksum)
    return stored


def _write_strings(writer: WritableFile, value: Any) -> int:
    items = np.asarray(value).reshape(-1).tolist()
    data, checksum = encode_strings([s.encode() if isinstance(s, str) else s for s in items])
    writer.write(data)
    return checksum

"""Writing one safetensors file."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import Any

import numpy as np

from tffs.checkpoints.arrays.dtypes import FLOAT4
from tffs.checkpoints.arrays.supply import Chunks, Outgoing, Supply, chunks_of, write_chunks
from tffs.checkpoints.formats.index import MAX_INDEX_BYTES
from tffs.checkpoints.formats.safetensors.header import METADATA_KEY, build_header
from tffs.checkpoints.names import quoted
from tffs.core import paths
from tffs.core.backend import Backend, WriteOptions
from tffs.core.checksums import crc32c
from tffs.errors import InvalidArgumentError, StatusError
from tffs.options import MIB
from tffs.runtime.workers import run_each

_CHECKSUM_THREADS, _WORTH_THREADS = 8, 32 * MIB


def require_writable(url: str, tensors: Iterable[Outgoing]) -> None:
    for tensor in tensors:
        if cause := obstacle(tensor):
            raise InvalidArgumentError(url, f"cannot save {quoted(tensor.name)}: {cause}")


def obstacle(tensor: Outgoing) -> str:
    """Why the format cannot hold this tensor, if it cannot."""
    if not tensor.dtype.safetensors:
        return f"safetensors has no {tensor.dtype.name} type"
    if tensor.name == METADATA_KEY:
        return f"safetensors reserves the name {METADATA_KEY}"
    if tensor.dtype is FLOAT4 and (not tensor.shape or tensor.shape[-1] % 2):
        return "float4 is stored in pairs, so it needs an even last axis"
    return ""


def stored_size(tensor: Outgoing) -> int:
    return tensor.nbytes // 2 if tensor.dtype is FLOAT4 else tensor.nbytes


def write_file(
    backend: Backend,
    url: str,
    supply: Supply,
    tensors: Sequence[Outgoing],
    metadata: Mapping[str, str],
) -> tuple[bytes, int]:
    """Returns the file's header and size."""
    # Gaps are illegal, so only this order keeps every tensor aligned.
    stored = sorted(tensors, key=lambda tensor: -tensor.dtype.itemsize)
    spans, size = {}, 0
    for tensor in stored:
        spans[tensor.name] = size, size + stored_size(tensor)
        size += stored_size(tensor)
    layout = {t.name: (t.dtype, t.shape, *spans[t.name]) for t in tensors}
    ties = {name: kept for name, kept in supply.ties.items() if kept in layout}
    header_with = partial(build_header, layout, metadata=metadata, ties=ties)
    header = header_with([0] * len(layout))
    if len(header) - 8 > MAX_INDEX_BYTES:
        raise InvalidArgumentError(
            url, "the header would pass safetensors' limit of 100 MB; save it in shards"
        )
    checksums: dict[str, int] = {}

    def finish_header() -> bytes:
        """A backend that can put the header in last asks when every checksum is known."""
        nonlocal header
        unknown = [tensor for tensor in tensors if tensor.name not in checksums]
        threads = _CHECKSUM_THREADS if size >= _WORTH_THREADS else 1
        found = run_each(partial(_checksum, supply), unknown, threads)
        checksums.update(zip((tensor.name for tensor in unknown), found, strict=True))
        header = header_with([checksums[name] for name in layout])
        return header

    def write_data(target: str, *, with_header: bool) -> None:
        with backend.open_writable(target) as writer, closing(supply.values(stored)) as values:
            if with_header:
                writer.write(finish_header())
            for tensor in stored:
                chunks, known = _stored_chunks(tensor, next(values)), checksums.get(tensor.name)
                checksums[tensor.name] = write_chunks(writer, chunks, supply.is_in_memory, known)

    if supply.is_in_memory:
        write_data(url, with_header=True)
        return header, len(header) + size

    # These values come only once, so the data goes to a file of its own until the header is known.
    front, body = paths.temporary_beside(url), paths.temporary_beside(url)
    try:
        write_data(body, with_header=False)
        with backend.open_writable(front) as writer:
            writer.write(finish_header())
        backend.concatenate([backend.stat(front), backend.stat(body)], url, WriteOptions())
    finally:
        for temporary in (front, body):
            with suppress(StatusError):
                backend.delete_file(temporary)
    return header, len(header) + size


def _stored_chunks(tensor: Outgoing, value: Any) -> Chunks:
    for chunk, is_own in chunks_of(tensor, value):
        if tensor.dtype is FLOAT4:
            nibbles = np.frombuffer(chunk, np.uint8)
            yield (nibbles[0::2] & 15 | nibbles[1::2] << 4).data, False
        else:
            yield chunk, is_own


def _checksum(supply: Supply, tensor: Outgoing) -> int:
    checksum = 0
    for chunk, _ in _stored_chunks(tensor, next(supply.values([tensor]))):
        checksum = crc32c(chunk, checksum)
    return checksum

"""`tffs.load` and `tffs.open_checkpoint`."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np

from tffs.backends.posix.reader import PosixRandomAccessFile
from tffs.checkpoints.arrays.dtypes import Array
from tffs.checkpoints.arrays.frameworks import get_framework
from tffs.checkpoints.checkpoint import Checkpoint
from tffs.checkpoints.formats.index import Record, Source
from tffs.checkpoints.formats.locator import open_index
from tffs.checkpoints.names import Names, as_patterns
from tffs.checkpoints.read.jobs import Job, plain_piece
from tffs.checkpoints.read.pieces import prepare
from tffs.checkpoints.read.progress import ProgressArgument
from tffs.core import paths
from tffs.errors import AbortedError, InvalidArgumentError

_READINGS = 5
_Result = TypeVar("_Result")


def open_checkpoint(
    url: paths.PathArgument,
    framework: str = "numpy",
    *,
    device: Any = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Checkpoint:
    """Read the index of a checkpoint in any format: a file, a prefix or a folder."""
    resolved = paths.resolve(url)
    chosen = get_framework(resolved, framework, device)
    return Checkpoint(*open_index(url, storage_options), chosen)


def load(
    url: paths.PathArgument,
    framework: str = "numpy",
    *,
    names: Names = None,
    device: Any = None,
    mmap: bool = False,
    progress: ProgressArgument = False,
    storage_options: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Read a checkpoint's tensors, or those that `names` (names or globs) picks.

    `mmap` maps a local file, copy-on-write, in place of reading it, and so verifies nothing.
    """
    if mmap and not paths.is_local(resolved := paths.resolve(url)):
        raise InvalidArgumentError(resolved, "mmap=True needs a local file")

    def read() -> dict[str, Any]:
        options = {"device": device, "storage_options": storage_options}
        with open_checkpoint(url, framework, **options) as opened:
            records = opened._choose(patterns, stacklevel=5)
            mapped = _map(records) if mmap else {}
            copied = opened._collect([Job(r) for r in records if r not in mapped], progress)
        if not mapped:
            return copied
        convert = opened._framework.convert
        return {r.name: convert(r, mapped[r]) if r in mapped else copied[r.name] for r in records}

    patterns = as_patterns(names)
    return again_if_replaced(read)


def again_if_replaced(read: Callable[[], _Result]) -> _Result:
    """GCS drops the version being read when a save replaces it. Then read the new one."""
    for _ in range(_READINGS - 1):
        with suppress(AbortedError):
            return read()
    return read()


def _map(records: list[Record]) -> dict[Record, Array]:
    """The tensors that lie in their files just as they must in memory."""
    prepare((record, piece) for record in records for piece in record.pieces)
    maps: dict[Source, memoryview] = {}
    arrays = {}
    for record in records:
        piece = plain_piece(record)
        if piece and piece.size and piece.offset % record.dtype.numpy.alignment == 0:
            file = piece.source.file
            assert isinstance(file, PosixRandomAccessFile)
            if piece.source not in maps:
                maps[piece.source] = file.memory_map(private=True)
            data = maps[piece.source][piece.offset : piece.offset + piece.size]
            arrays[record] = np.frombuffer(data, record.dtype.numpy).reshape(record.shape)
    return arrays

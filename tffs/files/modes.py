"""From a URL and a mode to a Python file."""

import codecs
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tffs.backends.posix.writer import PosixWritableFile
from tffs.core import paths
from tffs.core.backend import ABSENT, WritableFile, WriteOptions, version_mismatch
from tffs.errors import InvalidArgumentError, UnimplementedError
from tffs.files.compression import CompressingFile, DecompressedFile, choose_compression
from tffs.files.readable import open_reader
from tffs.files.spooled_append import SpooledAppend
from tffs.files.text import TextReader, TextWriter
from tffs.files.writable import EditableFile, WriteFile
from tffs.storage import Storage, get_storage

_SORTED_MODE = re.compile(r"\+?(a[bt]?|b[rwx]|rt?|t?[wx])")


def open_url(
    url: paths.PathArgument,
    mode: str = "rb",
    *,
    encoding: str | None = None,
    errors: str | None = None,
    newline: str | None = None,
    compression: str | None = None,
    content_type: str | None = None,
    metadata: Mapping[str, str] | None = None,
    if_generation_match: int | str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Any:
    """Open a local file or a GCS object, as the built-in `open` does; text is UTF-8 by default.

    In modes `w` and `x` only a clean `close()` or a `sync()` publishes. In mode `a` each write
    lands whole and once. `compression` is an fsspec codec's name, or "infer".
    """
    return open_file(
        get_storage(storage_options),
        paths.resolve_own(url),
        mode,
        write_options(content_type, metadata, if_generation_match),
        encoding=encoding,
        errors=errors,
        newline=newline,
        compression=compression,
    )


def write_options(
    content_type: str | None = None,
    metadata: Mapping[str, str] | None = None,
    if_generation_match: int | str | None = None,
) -> WriteOptions:
    if not isinstance(metadata, Mapping | None):
        raise InvalidArgumentError("metadata", "must be a dict of strings")
    version = None if if_generation_match is None else str(if_generation_match)
    return WriteOptions(version, content_type, dict(metadata or {}))


def open_file(
    storage: Storage,
    url: str,
    mode: str,
    options: WriteOptions,
    *,
    encoding: str | None = None,
    errors: str | None = None,
    newline: str | None = None,
    compression: str | None = None,
    block_size: int | None = None,
    defer: Callable[[WriteFile], object] | None = None,
) -> Any:
    """With `defer`, a written file is given to it, and is published only by its `commit`."""
    if not (isinstance(mode, str) and _SORTED_MODE.fullmatch("".join(sorted(mode)))):
        raise InvalidArgumentError(url, f"invalid mode {mode!r}")
    if block_size is not None and not (isinstance(block_size, int) and block_size >= 0):
        raise InvalidArgumentError(url, f"block_size must be 0 or more bytes, not {block_size!r}")
    is_text, encoding = "b" not in mode, _check_text_options(url, encoding, newline)
    compression = choose_compression(url, compression)
    kind = mode.strip("bt+")
    if kind == "r" and "+" not in mode:
        if options.if_version is not None:
            raise InvalidArgumentError(url, "if_generation_match is for writing")
        reader: Any = open_reader(storage, url, block_size or 0)
        if compression:
            reader = DecompressedFile(reader, compression)
        return TextReader(reader, encoding, errors, newline) if is_text else reader

    if "+" in mode and (compression or kind == "a" or not paths.is_local(url)):
        raise UnimplementedError(url, "of the + modes, only r+, w+ and x+ on a local file work")
    writer = _open_writer(storage, url, kind, options)
    try:
        if defer and kind == "a":
            writer = SpooledAppend(writer)
        if compression:
            writer = CompressingFile(writer, compression, appends=kind == "a")
    except BaseException:
        writer.discard()
        raise
    file_type = EditableFile if isinstance(writer, PosixWritableFile) else WriteFile
    file = file_type(writer, kind + "b" + "+" * ("+" in mode), deferred=defer is not None)
    if defer:
        defer(file)
    return TextWriter(file, encoding, errors, newline) if is_text else file


def _check_text_options(url: str, encoding: str | None, newline: str | None) -> str:
    if newline not in (None, "", "\n", "\r", "\r\n"):
        raise InvalidArgumentError(url, f"invalid newline {newline!r}")
    try:
        if encoding not in (None, "locale"):
            codecs.lookup(str(encoding))
    except LookupError:
        raise InvalidArgumentError(url, f"unknown encoding {encoding!r}") from None
    return encoding or "utf-8"


def _open_writer(storage: Storage, url: str, kind: str, options: WriteOptions) -> WritableFile:
    backend = storage.backend(url)
    if kind != "w" and options.if_version not in (None, ABSENT if kind == "x" else None):
        raise InvalidArgumentError(url, "if_generation_match is for mode w")
    if kind == "r":
        return storage.posix.open_for_update(url)
    if kind == "a":
        return backend.open_appendable(url, options)
    if kind == "x":
        options = replace(options, if_version=ABSENT)
        # Only to fail early: the condition on the write is what holds against a race.
        with suppress(PermissionError):
            if paths.is_gcs(url) and storage.gcs.api.stat(url):
                raise version_mismatch(url, ABSENT)
    return backend.open_writable(url, options)

"""Copying, moving and joining single files, within a backend or across two."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace

from tffs.core import paths
from tffs.core.backend import ABSENT, WriteOptions
from tffs.core.stat import Stat
from tffs.core.statuses import os_errors
from tffs.errors import InvalidArgumentError, IsDirectoryError
from tffs.files.readable import RemoteFile
from tffs.options import MIB
from tffs.runtime.random_access import Progress
from tffs.runtime.workers import check_cancelled, run_each
from tffs.storage import Storage

_LOCAL_PIECE = 4 * MIB
_PLAIN = WriteOptions()


def is_streamed(source: Stat, target: str) -> bool:
    """Whether a copy's bytes pass through this process."""
    return paths.is_local(source.url) != paths.is_local(target)


def pieces(storage: Storage, source: Stat) -> Iterator[bytes | memoryview]:
    """A file's bytes in order, verified before the last. Each piece is good until the next."""
    if paths.is_local(source.url):
        with os_errors(source.url), open(source.url, "rb", buffering=0) as stream:
            while data := stream.read(_LOCAL_PIECE):
                yield data
    else:
        file = storage.backend(source.url).open_random_access(source.url, known=source)
        with RemoteFile(storage, file) as reader:
            yield from reader.pieces()


def _stream(
    storage: Storage,
    sources: Sequence[Stat],
    target: str,
    options: WriteOptions,
    progress: Progress | None,
) -> None:
    with storage.backend(target).open_writable(target, options) as writer:
        for source in sources:
            with closing(pieces(storage, source)) as content:  # type: ignore[type-var]
                for piece in content:
                    check_cancelled()
                    writer.write(piece)
                    if progress:
                        progress(len(piece))


def copy_file(
    storage: Storage,
    source: Stat,
    target: str,
    options: WriteOptions = _PLAIN,
    progress: Progress | None = None,
) -> None:
    """The target appears whole or not at all. Its folder must exist, where folders must."""
    if source.is_dir:
        raise IsDirectoryError(source.url)
    if is_streamed(source, target) or replace(options, if_version=None) != _PLAIN:
        _stream(storage, [source], target, options, progress)
        return
    if options.if_version in (None, ABSENT):
        storage.backend(target).copy(source, target, overwrite=options.if_version is None)
    else:
        merge(storage, [source.url], target, options)
    if progress:
        progress(source.size)


def move_file(
    storage: Storage,
    source: Stat,
    target: str,
    options: WriteOptions = _PLAIN,
    progress: Progress | None = None,
) -> None:
    """The source goes only once the target is confirmed, and only if it has not changed."""
    if is_streamed(source, target):
        copy_file(storage, source, target, options, progress)
        storage.backend(source.url).delete_moved(source)
        return
    storage.backend(target).rename(source, target, overwrite=options.if_version is None)
    if progress:
        progress(source.size)


def merge(storage: Storage, urls: Sequence[str], target: str, options: WriteOptions) -> None:
    """Join files into `target`: by compose within a bucket, and otherwise through this process."""
    if not urls:
        raise InvalidArgumentError(target, "there is nothing to merge")
    distinct = list(dict.fromkeys(urls))
    limit = storage.file_concurrency(distinct)
    found = run_each(lambda url: storage.backend(url).stat(url), distinct, limit)
    if folder := next((source for source in found if source.is_dir), None):
        raise IsDirectoryError(folder.url)
    by_url = dict(zip(distinct, found, strict=True))
    sources = [by_url[url] for url in urls]
    homes = {paths.split_gcs(url)[0] if paths.is_gcs(url) else "/" for url in (*distinct, target)}
    if len(homes) == 1:
        storage.backend(target).concatenate(sources, target, options)
    else:
        _stream(storage, sources, target, options, None)

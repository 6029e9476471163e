"""Deleting trees, and the temporaries that killed writers left."""

import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial

from tffs.core import paths
from tffs.core.stat import Stat
from tffs.errors import InvalidArgumentError, IsDirectoryError
from tffs.operations import patterns
from tffs.operations.search import stat_entry
from tffs.runtime.workers import run_each
from tffs.storage import Storage


class NotAFileError(IsDirectoryError, ValueError):
    """Also the ValueError that fsspec's local filesystem raises."""


def delete_tree(storage: Storage, url: str) -> None:
    """Delete a file, or a folder and all below it. A link is unlinked; a bucket is emptied."""
    delete_entries(storage, tree_of(storage, stat_entry(storage, url)))


def delete_matches(
    storage: Storage, urls: Sequence[str], *, recursive: bool, maxdepth: int | None = None
) -> set[Stat]:
    """Delete paths and patterns. Nothing goes if one of them is missing or needs `recursive`."""

    def doomed(url: str) -> list[Stat]:
        entries, matched = patterns.match(storage, url, maxdepth)
        folders = [entry for entry in entries if entry.is_dir and not entry.is_link]
        others = [entry for entry in entries if entry.is_link or not entry.is_dir]
        if not recursive:
            if folders and not matched:
                raise NotAFileError(url, "it is a folder; delete it recursively")
            return others
        if maxdepth is not None:
            return others + patterns.with_contents(storage, folders, maxdepth, matched=matched)
        limit = storage.file_concurrency(entries)
        trees = run_each(partial(tree_of, storage), patterns.outermost(entries), limit)
        return [entry for tree in trees for entry in tree]

    found = run_each(doomed, urls, storage.file_concurrency(urls))
    deleted = {entry for entries in found for entry in entries}
    delete_entries(storage, deleted)
    return deleted


def tree_of(storage: Storage, top: Stat) -> list[Stat]:
    """All that deleting `top` removes, temporaries included."""
    if top.url == "/":
        raise InvalidArgumentError(top.url, "refusing to delete the whole disk")
    if not top.is_dir or top.is_link:
        return [top]
    return [top, *storage.backend(top.url).list(top.url, recursive=True, temporaries=True)]


def delete_entries(storage: Storage, entries: Iterable[Stat]) -> None:
    """Delete the files in parallel, and then the folders that they leave empty."""
    files: list[Stat] = []
    folders: list[Stat] = []
    for entry in entries:
        (folders if entry.is_dir and not entry.is_link else files).append(entry)

    def delete_file(entry: Stat) -> None:
        with suppress(FileNotFoundError):
            storage.backend(entry.url).delete_file(entry.url, entry)

    run_each(delete_file, files, storage.file_concurrency(files))
    delete_folders(storage, folders)


def delete_folders(storage: Storage, folders: Iterable[Stat]) -> None:
    deepest_first = sorted(folders, key=lambda folder: folder.url, reverse=True)
    run_each(
        lambda folder: storage.backend(folder.url).delete_dir(folder.url, folder),
        deepest_first,
        storage.file_concurrency(deepest_first),
    )


def find_garbage(storage: Storage, url: str, min_age: float) -> list[Stat]:
    """The temporaries below `url` that nobody has written for `min_age` seconds."""
    cutoff = time.time_ns() - min_age * 1e9
    found = storage.backend(url).list(url, recursive=True, temporaries=True)
    return [
        entry
        for entry in found
        if paths.is_temporary(entry.url) and not entry.is_dir and entry.mtime_ns <= cutoff
    ]

"""What a path that may be a pattern stands for, with fsspec's meaning."""

import re
from collections.abc import Iterable

from tffs.core.backend import find_stat
from tffs.core.stat import Stat
from tffs.errors import InvalidArgumentError, NotDirectoryError, NotFoundError
from tffs.operations import search
from tffs.runtime.workers import run_each
from tffs.storage import Storage

_MAGIC = re.compile(r"[*?\[]")


def has_magic(url: str) -> bool:
    return bool(_MAGIC.search(url))


def glob(storage: Storage, pattern: str, maxdepth: int | None = None) -> list[Stat]:
    from fsspec.utils import glob_translate

    search.check_depth(pattern, maxdepth)
    if not (magic := _MAGIC.search(pattern)):
        literal = find_stat(storage.backend(pattern), pattern)
        return [literal] if literal else []
    cut = pattern.rindex("/", 0, magic.start())
    root, rest = pattern[:cut] or "/", pattern[cut + 1 :]
    try:
        glob_translate(rest)
    except ValueError as error:
        raise InvalidArgumentError(pattern, str(error)) from None
    found = search.match_below(
        storage, root, rest, glob_translate, magic="*?[", deep=True, maxdepth=maxdepth
    )
    return sorted(found, key=lambda entry: entry.url)


def match(storage: Storage, url: str, maxdepth: int | None = None) -> tuple[list[Stat], bool]:
    """What `url` names, and whether as a pattern. NotFoundError if nothing.

    A name that exists is no pattern, so that a listed `a[1]` can never stand for `a1`.
    """
    search.check_depth(url, maxdepth)
    try:
        return [search.stat_entry(storage, url)], False
    except (FileNotFoundError, NotDirectoryError):
        if not has_magic(url):
            raise
    if found := glob(storage, url, maxdepth):
        return found, True
    raise NotFoundError(url, "nothing matches")


def with_contents(
    storage: Storage, entries: Iterable[Stat], maxdepth: int | None, *, matched: bool
) -> list[Stat]:
    """The entries and what is below them, once each. A pattern's match has used up one level."""
    found = {(entry.url, entry.is_dir): entry for entry in entries}
    depth = None if maxdepth is None else maxdepth - matched
    folders = [entry for entry in found.values() if entry.is_dir]
    if depth is None:
        folders = outermost(folders)
    if depth != 0:
        limit = storage.file_concurrency(folders)
        for below in run_each(lambda it: search.find(storage, it.url, depth), folders, limit):
            found |= {(entry.url, entry.is_dir): entry for entry in below}
    return [found[key] for key in sorted(found)]


def outermost(entries: Iterable[Stat]) -> list[Stat]:
    """Leave out whatever lies in a folder that is also there."""
    kept: list[Stat] = []
    inside = None
    for entry in sorted(entries, key=lambda entry: (entry.url.split("/"), entry.is_dir)):
        if inside is None or not (entry.url + "/" * entry.is_dir).startswith(inside):
            kept.append(entry)
            inside = entry.url + "/" if entry.is_dir and not entry.is_link else None
    return kept

"""Where each file of a copy or move goes, with fsspec's meaning, checked before any is written."""

import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

from tffs.core import paths
from tffs.core.backend import is_known_folder
from tffs.core.stat import Stat
from tffs.errors import InvalidArgumentError
from tffs.operations import patterns, search
from tffs.runtime.workers import run_each
from tffs.storage import Storage


class Operand(NamedTuple):
    url: str
    has_slash: bool = False
    """A source that ends in a slash is a folder's contents, and such a target is a folder."""


class Step(NamedTuple):
    source: Stat
    target: str


def plan(
    storage: Storage,
    sources: Operand | Sequence[Operand],
    target: Operand,
    *,
    recursive: bool,
    maxdepth: int | None = None,
) -> list[Step]:
    """Several sources all land inside the target."""
    if isinstance(sources, Operand):
        return checked(_plan_one(storage, sources, target, recursive, maxdepth))
    folder = Operand(target.url, has_slash=True)
    plans = run_each(
        lambda source: _plan_one(storage, source, folder, recursive, maxdepth),
        sources,
        storage.file_concurrency(source.url for source in sources),
    )
    return checked([step for steps in plans for step in steps])


def plan_pairs(storage: Storage, sources: Sequence[str], targets: Sequence[str]) -> list[Step]:
    if len(sources) != len(targets):
        cause = f"{len(sources)} sources need as many targets, not {len(targets)}"
        raise InvalidArgumentError(next(iter([*sources, *targets])), cause)
    limit = storage.file_concurrency(sources)
    found = run_each(lambda url: search.stat_entry(storage, url), sources, limit)
    return checked([Step(*pair) for pair in zip(found, targets, strict=True)])


def _plan_one(
    storage: Storage, source: Operand, target: Operand, recursive: bool, maxdepth: int | None
) -> list[Step]:
    entries, matched = patterns.match(storage, source.url, maxdepth)
    if recursive:
        entries = patterns.with_contents(storage, entries, maxdepth, matched=matched)
    if not recursive or maxdepth is not None:
        entries = [entry for entry in entries if not entry.is_dir]
    if not entries:
        return []
    if matched:
        base = _common_folder([entry.url for entry in entries])
    elif source.has_slash and entries[0].url + "/" * entries[0].is_dir != source.url:
        base = source.url
    elif target.has_slash or is_known_folder(storage.backend(target.url), target.url):
        base = source.url.rpartition("/")[0]
    else:
        base = source.url
    return list(_below(entries, base, target.url))


def _common_folder(urls: list[str]) -> str:
    if len(urls) == 1:
        return urls[0].rpartition("/")[0]
    columns = zip(*(url.split("/") for url in urls), strict=False)
    return "/".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, columns))


def _below(entries: Iterable[Stat], base: str, root: str) -> Iterator[Step]:
    real_root = os.path.realpath(root) if paths.is_local(root) else None
    for entry in entries:
        if entry.url == base:
            yield Step(entry, root)
            continue
        name = entry.url[len(base.removesuffix("/")) + 1 :]
        target = paths.join(root, name)
        if real_root and ({"", ".", ".."} & set(name.split("/")) or "\0" in name):
            raise InvalidArgumentError(entry.url, f"this name has no place inside {root}")
        is_download = real_root and not paths.is_local(entry.url)
        if real_root and is_download and not paths.is_within(os.path.realpath(target), real_root):
            raise InvalidArgumentError(entry.url, f"a link would lead it out of {root}")
        yield Step(entry, target)


def checked(steps: list[Step]) -> list[Step]:
    """Refuse a plan in which one step would overwrite what another reads or writes."""
    steps = list(dict.fromkeys(steps))
    files = [step for step in steps if not step.source.is_dir]
    sources = {step.source.url for step in files}
    writers: dict[str, str] = {}
    for source, target in files:
        if paths.is_gcs(target):
            paths.check_gcs(target)
        if (other := writers.setdefault(target, source.url)) != source.url:
            raise InvalidArgumentError(target, f"both {other} and {source.url} would land here")
        if target in sources and target != source.url:
            raise InvalidArgumentError(target, "it is both a source and a target")
    return steps

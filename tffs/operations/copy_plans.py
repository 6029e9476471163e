"""Where each file of a copy or move goes, with fsspec's meaning, checked before any is written."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import takewhile
from typing import NamedTuple

from tffs.core import paths
from tffs.core.backend import is_known_folder
from tffs.core.stat import Stat
from tffs.errors import InvalidArgumentError, IsDirectoryError
from tffs.operations import patterns, search
from tffs.operations.operands import Operand, as_operand, passing_over_missing
from tffs.runtime.workers import run_each
from tffs.storage import Storage


class Step(NamedTuple):
    source: Stat
    target: str
    is_whole: bool = False
    """The source is a folder that goes with all it holds, so that one rename can move it."""

    @property
    def is_folder(self) -> bool:
        return self.source.is_dir and not self.source.is_link


def plan(
    storage: Storage,
    sources: Operand | Sequence[Operand],
    target: Operand,
    *,
    recursive: bool,
    maxdepth: int | None = None,
    skip_missing: bool = False,
    for_move: bool = False,
) -> list[Step]:
    """Several sources all land inside the target.

    With `for_move`, a lone folder that its server may be able to rename is not listed.
    """
    if isinstance(sources, Operand):
        sources = [sources]
    else:
        target, for_move = Operand(target.url, has_slash=True), False

    def plan_one(source: Operand) -> list[Step]:
        with passing_over_missing(skip_missing):
            return _plan_one(storage, source, target, recursive, maxdepth, for_move)
        return []

    plans = run_each(plan_one, sources, storage.file_concurrency(it.url for it in sources))
    return checked(storage, [step for steps in plans for step in steps])


def plan_pairs(
    storage: Storage,
    sources: Sequence[str | Operand],
    targets: Sequence[str | Operand],
    *,
    skip_missing: bool = False,
) -> list[Step]:
    """Each source goes to the target at its place in the list. A folder's contents do not."""
    if len(sources) != len(targets):
        cause = f"{len(sources)} sources need as many targets, not {len(targets)}"
        raise InvalidArgumentError(as_operand([*sources, *targets][0]).url, cause)

    def plan_one(pair: tuple[Operand, Operand]) -> Step | None:
        with passing_over_missing(skip_missing):
            source, target = search.stat_operand(storage, pair[0]), pair[1]
            if target.has_slash and not source.is_dir:
                raise IsDirectoryError(target.url, "a name that ends in a slash is a folder")
            return Step(source, target.url)
        return None

    pairs = list(zip(map(as_operand, sources), map(as_operand, targets), strict=True))
    steps = run_each(plan_one, pairs, storage.file_concurrency(it.url for it, _ in pairs))
    return checked(storage, [step for step in steps if step])


def _plan_one(
    storage: Storage,
    source: Operand,
    target: Operand,
    recursive: bool,
    maxdepth: int | None,
    for_move: bool,
) -> list[Step]:
    tops, matched = patterns.match(storage, source, maxdepth)
    is_deep = recursive and maxdepth is None
    if matched and is_deep:
        tops = patterns.with_markers(storage, patterns.outermost(tops))
    entries = tops
    is_lone_folder = is_deep and not matched and tops[0].is_dir
    if recursive and not (for_move and is_lone_folder and _may_rename(storage, source, target)):
        entries = patterns.with_contents(storage, tops, maxdepth, matched=matched)
    if not is_deep:
        entries = [entry for entry in entries if not entry.is_dir]
    if not entries:
        return []
    if matched:
        base = _common_folder([entry.url for entry in entries])
    elif source.has_slash and not source.keeps_name:
        base = source.url
    elif target.has_slash or is_known_folder(storage.backend(target.url), target.url):
        base = source.url.rpartition("/")[0]
    else:
        base = source.url
    whole = {top.url for top in patterns.outermost(tops)} if is_deep else set()
    return [
        step._replace(is_whole=True) if step.is_folder and step.source.url in whole else step
        for step in below(storage, entries, base, target.url)
    ]


def _may_rename(storage: Storage, source: Operand, target: Operand) -> bool:
    backend = storage.backend(source.url)
    is_one_server = backend.is_remote and backend.can_concatenate([source.url], target.url)
    return is_one_server and backend.has_real_folders(source.url)


def _common_folder(urls: list[str]) -> str:
    if len(urls) == 1:
        return urls[0].rpartition("/")[0]
    columns = zip(*(url.split("/") for url in urls), strict=False)
    return "/".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, columns))


def below(storage: Storage, entries: Sequence[Stat], base: str, root: str) -> list[Step]:
    """Steps that put each entry under `root`, by its name below `base`."""
    start = 1 if base == "/" else len(base) + 1
    steps = [
        Step(entry, root if entry.url == base else paths.join(root, entry.url[start:]))
        for entry in entries
    ]
    is_download = bool(steps) and storage.backend(steps[0].source.url).is_remote
    if is_download and storage.backend(root).local_path(root):
        return list(_fit_for_disk(steps, root))
    return steps


def _fit_for_disk(steps: list[Step], root: str) -> Iterator[Step]:
    """Object names are free text, so refuse those that a disk would take for something else."""
    real_folder = cache(os.path.realpath)
    folders = patterns.folders_above(step.target for step in steps)
    folders |= {step.target for step in steps if step.source.is_dir}
    for step in steps:
        source, target, _ = step
        if target != root:
            name = target[len(paths.join(root, "")) :]
            if {"", ".", ".."} & set(name.split("/")) or "\0" in name:
                raise InvalidArgumentError(source.url, f"this name has no place inside {root}")
            real = real_folder(target if os.path.islink(target) else paths.parent(target))
            if not paths.is_within(real, real_folder(root)):
                raise InvalidArgumentError(source.url, f"a link would lead it out of {root}")
        if source.is_dir or target not in folders:
            yield step
        elif source.size:  # An empty one is only the marker that some tools write for a folder.
            cause = "it is both a file and a folder, which a disk cannot hold; copy them apart"
            raise InvalidArgumentError(source.url, cause)


def through_links(storage: Storage, steps: Sequence[Step]) -> Iterator[Step]:
    """The steps, with each link to a folder that cannot stay a link made a folder."""
    folders = {step.source.url for step in steps if step.source.is_dir}
    for step in steps:
        source, target, _ = step
        if not (source.is_link and source.is_dir) or stays_link(storage, step, folders):
            yield step
            continue
        inner = [Step(replace(source, is_link=False), target)]
        if paths.parent(source.url) in folders:  # The plan's listing did not go through it.
            refuse_cycle(source.url)
            inner += below(storage, search.find(storage, source.url), source.url, target)
        yield from through_links(storage, inner)


def stays_link(storage: Storage, step: Step, copied_folders: set[str]) -> bool:
    """A link inside a copied folder stays one, where the target can hold links."""
    is_inner = step.source.is_link and paths.parent(step.source.url) in copied_folders
    return is_inner and storage.backend(step.target).can_copy(step.source.url, step.target)


def refuse_cycle(link: str) -> None:
    real = os.path.realpath(link)
    if any(os.path.realpath(folder) == real for folder in patterns.folders_above([link])):
        raise InvalidArgumentError(link, "this link leads to a folder that holds it")


def without(steps: Sequence[Step], is_excluded: Callable[[str], object]) -> list[Step]:
    """Leave out steps by their names within the folder being copied, and folders so emptied."""
    folders = {step.source.url for step in steps if step.source.is_dir}
    kept: list[Step] = []
    dropped: list[Step] = []
    for step in steps:
        top = paths.parent(step.source.url)
        is_top_folder = step.source.is_dir and (top not in folders or top == step.source.url)
        while top in folders and (above := paths.parent(top)) != top and above in folders:
            top = above
        name = patterns.with_slash(step.source)[len(paths.join(top, "")) :]
        (dropped if not is_top_folder and is_excluded(name) else kept).append(step)
    emptied = patterns.folders_above(step.source.url for step in dropped)
    emptied -= patterns.folders_above(step.source.url for step in kept if not step.is_folder)
    return [step for step in kept if not (step.is_folder and step.source.url in emptied)]


def checked(storage: Storage, steps: list[Step]) -> list[Step]:
    """Refuse a plan in which one step would overwrite what another reads or writes."""
    steps = list(dict.fromkeys(steps))
    files = [step for step in steps if not step.source.is_dir]
    sources = {step.source.url for step in files}
    writers: dict[str, Stat] = {}
    for source, target, _ in files:
        storage.backend(target).check_name(target)
        if (other := writers.setdefault(target, source)) is not source:
            raise InvalidArgumentError(target, f"both {other.url} and {source.url} would land here")
        if target in sources and target != source.url:
            raise InvalidArgumentError(target, "it is both a source and a target")
    return steps

"""Carrying out a plan of copies or moves, in parallel."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import TypeVar

from tffs.core import paths
from tffs.core.backend import ABSENT, WriteOptions, find_stat
from tffs.core.stat import PinnedStat
from tffs.errors import AbortedError, InvalidArgumentError
from tffs.operations import file_copy, search
from tffs.operations.copy_plans import Step, below, checked, stays_link, through_links
from tffs.operations.delete import delete_folders
from tffs.operations.patterns import folders_above
from tffs.runtime.random_access import Progress
from tffs.runtime.workers import run_each
from tffs.storage import Storage

Tracker = Callable[[Step], AbstractContextManager[Progress | None]]
"""Entered around each file, in that file's thread. If it swallows an error, the rest go on."""
OptionsFor = WriteOptions | Callable[[Step], WriteOptions]

# A large file has many streams of its own, and each file under way holds a piece in memory.
_LARGE_FILES_AT_ONCE = 8

_Result = TypeVar("_Result")


def untracked(step: Step) -> AbstractContextManager[None]:
    return nullcontext()


def copy(
    storage: Storage,
    steps: Sequence[Step],
    options: OptionsFor,
    track: Tracker = untracked,
    *,
    skip_vanished: bool = False,
) -> None:
    """Between local folders, a link inside stays a link. Otherwise links are followed."""
    steps = checked(storage, list(through_links(storage, steps)))
    folders = {step.source.url for step in steps if step.source.is_dir}

    def copy_one(step: Step, progress: Progress | None) -> None:
        source, target, _ = step
        chosen = options(step) if callable(options) else options
        if stays_link(storage, step, folders):
            if chosen.if_version == ABSENT:
                file_copy.require_absent(storage, target)
            storage.backend(target).copy_link(source, target)
            return
        try:
            file_copy.copy_file(storage, source, target, chosen, progress)
        except (FileNotFoundError, AbortedError):
            if not (skip_vanished and find_stat(storage.backend(source.url), source.url) is None):
                raise

    run_steps(storage, steps, copy_one, track)


def move(
    storage: Storage, steps: Sequence[Step], options: OptionsFor, track: Tracker = untracked
) -> None:
    """A whole folder moves in one atomic rename where that can be done, else file by file."""
    steps = list(_links_as_leaves(steps))
    for source, target, _ in steps:
        if isinstance(source, PinnedStat):
            raise InvalidArgumentError(source.url, "a version cannot be moved; copy it")
        if source.is_dir and target != source.url and paths.is_within(target, source.url):
            raise InvalidArgumentError(source.url, f"cannot move a folder into itself, to {target}")
        if source.is_link and source.is_dir and file_copy.is_streamed(storage, source, target):
            raise InvalidArgumentError(source.url, "a link to a folder cannot be moved to a bucket")
    steps = _rename_folders(storage, [it for it in steps if it.source.url != it.target], track)

    def move_one(step: Step, progress: Progress | None) -> None:
        chosen = options(step) if callable(options) else options
        file_copy.move_file(storage, step.source, step.target, chosen, progress)

    # A link that leaves the disk is read through, so it goes before what it may lead to.
    run_steps(storage, [step for step in steps if step.source.is_link], move_one, track)
    run_steps(storage, [step for step in steps if not step.source.is_link], move_one, track)
    delete_folders(storage, [step.source for step in steps if step.is_folder])


def _links_as_leaves(steps: Sequence[Step]) -> Iterator[Step]:
    """Moving a link must not move what it leads to."""
    links = tuple(
        step.source.url + "/" for step in steps if step.source.is_link and step.source.is_dir
    )
    return (step for step in steps if not step.source.url.startswith(links))


def _rename_folders(storage: Storage, steps: list[Step], track: Tracker) -> list[Step]:
    """Rename the whole folders that can be, and return the steps that are left."""
    renamed = {
        source.url
        for source, target, is_whole in steps
        if is_whole
        and not file_copy.is_streamed(storage, source, target)
        and storage.backend(target).rename_folder(source.url, target)
    }
    if not renamed and len(steps) == 1 and steps[0].is_whole:  # The plan did not list it.
        folder, target, _ = steps[0]
        contents = below(storage, search.find(storage, folder.url), folder.url, target)
        return checked(storage, steps + contents)
    left = []
    for step in steps:
        is_renamed = step.is_folder and step.source.url in renamed
        if not (is_renamed or (renamed and renamed & folders_above([step.source.url]))):
            left.append(step)
        elif not step.is_folder:
            with track(step) as progress:
                if progress:
                    progress(step.source.size)
    return left


def _create_folders(storage: Storage, steps: Sequence[Step], limit: int) -> None:
    """Create the outermost folders and the empty ones. Their files imply all the others."""
    folders = {step.target: step.source for step in steps if step.is_folder}
    filled = {paths.parent(step.target) for step in steps}
    # One that was only implied at the source stays so, and goes with its last file.
    outermost = [
        url for url, it in folders.items() if it.version and paths.parent(url) not in folders
    ]

    def create(url: str) -> None:
        try:
            storage.backend(url).create_dirs(url)
        except PermissionError:  # Who may not list can still upload the files.
            if url not in filled:
                raise

    run_each(create, outermost, limit)
    run_each(create, folders.keys() - filled - set(outermost), limit)


def concurrency(storage: Storage, steps: Sequence[Step]) -> int:
    return storage.file_concurrency(url for step in steps for url in (step.source, step.target))


def run_steps(
    storage: Storage,
    steps: Sequence[Step],
    action: Callable[[Step, Progress | None], None],
    track: Tracker,
) -> None:
    """Create the plan's folders, and call `action` for each of its files, many at a time."""
    limit = concurrency(storage, steps)
    _create_folders(storage, steps, limit)

    @cache
    def ensure_folder(folder: str) -> None:
        storage.backend(folder).ensure_parent(paths.join(folder, "file"))

    def run_step(step: Step) -> None:
        with track(step) as progress:
            ensure_folder(paths.parent(step.target))
            action(step, progress)

    run_by_size(storage, run_step, [step for step in steps if not step.is_folder], limit)


def run_by_size(
    storage: Storage, action: Callable[[Step], _Result], steps: Sequence[Step], limit: int
) -> list[_Result]:
    """Small files `limit` at a time, and then a few large ones at a time."""
    small: list[Step] = []
    large: list[Step] = []
    for step in steps:
        is_large = step.source.size > file_copy.SMALL_FILE
        is_large = is_large and file_copy.is_streamed(storage, step.source, step.target)
        (large if is_large else small).append(step)
    results = run_each(action, small, max(limit, _LARGE_FILES_AT_ONCE))
    return results + run_each(action, large, _LARGE_FILES_AT_ONCE)

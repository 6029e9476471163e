"""Carrying out a plan of copies or moves, in parallel."""

import errno
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from tffs.core import paths
from tffs.core.backend import WriteOptions
from tffs.errors import InvalidArgumentError
from tffs.operations import file_copy, search
from tffs.operations.copy_plans import Step, checked
from tffs.operations.delete import delete_folders
from tffs.options import MIB
from tffs.runtime.random_access import Progress
from tffs.runtime.workers import run_each
from tffs.storage import Storage

Tracker = Callable[[Step], AbstractContextManager[Progress | None]]
"""Entered around each file, in that file's thread."""

# A large file has many streams of its own, and each file under way holds a piece in memory.
_LARGE_FILE, _LARGE_FILES_AT_ONCE = 2 * MIB, 8


def untracked(step: Step) -> AbstractContextManager[None]:
    return nullcontext()


def copy(
    storage: Storage,
    steps: Sequence[Step],
    options: WriteOptions,
    track: Tracker = untracked,
    *,
    skip_vanished: bool = False,
) -> None:
    """Between local folders, a link inside stays a link. Otherwise links are followed."""
    steps = checked(list(_through_links(storage, steps)))
    folders = {step.source.url for step in steps if step.source.is_dir}

    def copy_one(step: Step, progress: Progress | None) -> None:
        source, target = step
        if source.is_link and paths.is_local(target) and paths.parent(source.url) in folders:
            storage.posix.copy_link(source, target)
            return
        try:
            file_copy.copy_file(storage, source, target, options, progress)
        except FileNotFoundError as error:
            if not (skip_vanished and error.filename == source.url):
                raise

    _run(storage, steps, copy_one, track)


def _through_links(storage: Storage, steps: Sequence[Step]) -> Iterator[Step]:
    """The steps, with each link to a folder that cannot stay a link made a folder."""
    folders = {step.source.url for step in steps if step.source.is_dir}
    for step in steps:
        source, target = step
        is_inner = source.is_link and paths.parent(source.url) in folders
        if not (source.is_link and source.is_dir) or (is_inner and paths.is_local(target)):
            yield step
            continue
        inner = [Step(replace(source, is_link=False), target)]
        if is_inner:  # The plan's listing did not go through it.
            _refuse_cycle(source.url)
            below = search.find(storage, source.url)
            inner += [Step(entry, target + entry.url[len(source.url) :]) for entry in below]
        yield from _through_links(storage, inner)


def _refuse_cycle(link: str) -> None:
    real, folder = os.path.realpath(link), link
    while folder != "/":
        folder = paths.parent(folder)
        if os.path.realpath(folder) == real:
            raise InvalidArgumentError(link, "this link leads to a folder that holds it")


def move(
    storage: Storage, steps: Sequence[Step], options: WriteOptions, track: Tracker = untracked
) -> None:
    steps = [step for step in _links_as_leaves(steps) if step.source.url != step.target]
    for source, target in steps:
        if source.is_dir and paths.is_within(target, source.url):
            raise InvalidArgumentError(source.url, f"cannot move a folder into itself, to {target}")
        if source.is_link and source.is_dir and not paths.is_local(target):
            raise InvalidArgumentError(source.url, "a link to a folder cannot be moved to GCS")
    if _rename_whole(storage, steps):
        return

    def move_one(step: Step, progress: Progress | None) -> None:
        file_copy.move_file(storage, *step, options, progress)

    # A link that leaves the disk is read through, so it goes before what it may lead to.
    _run(storage, [step for step in steps if step.source.is_link], move_one, track)
    _run(storage, [step for step in steps if not step.source.is_link], move_one, track)
    delete_folders(storage, [step.source for step in steps if _is_folder(step)])


def _links_as_leaves(steps: Sequence[Step]) -> Iterator[Step]:
    """Moving a link must not move what it leads to."""
    links = tuple(
        step.source.url + "/" for step in steps if step.source.is_link and step.source.is_dir
    )
    return (step for step in steps if not step.source.url.startswith(links))


def _rename_whole(storage: Storage, steps: Sequence[Step]) -> bool:
    """Move a local folder in one atomic step, if that is what the plan amounts to."""
    if not steps or not _is_folder(top := steps[0]) or file_copy.is_streamed(*top):
        return False
    if not paths.is_local(top.target) or os.path.lexists(top.target):
        return False
    planned = {step.source.url for step in steps[1:]}
    if planned != {entry.url for entry in search.find(storage, top.source.url)} or any(
        target != top.target + source.url[len(top.source.url) :] for source, target in steps
    ):
        return False
    storage.posix.ensure_parent(top.target)
    try:
        storage.posix.rename(top.source, top.target, overwrite=False)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        return False
    return True


def _is_folder(step: Step) -> bool:
    return step.source.is_dir and not step.source.is_link


def _create_folders(storage: Storage, steps: Sequence[Step], limit: int) -> None:
    """Create the outermost folders and the empty ones. Their files imply all the others."""
    folders = {step.target: step.source for step in steps if _is_folder(step)}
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


def _run(
    storage: Storage,
    steps: Sequence[Step],
    action: Callable[[Step, Progress | None], None],
    track: Tracker,
) -> None:
    limit = storage.file_concurrency(url for step in steps for url in (step.source, step.target))
    _create_folders(storage, steps, limit)

    def run_step(step: Step) -> None:
        storage.backend(step.target).ensure_parent(step.target)
        with track(step) as progress:
            action(step, progress)

    small: list[Step] = []
    large: list[Step] = []
    for step in steps:
        if not _is_folder(step):
            is_large = step.source.size > _LARGE_FILE and file_copy.is_streamed(*step)
            (large if is_large else small).append(step)
    run_each(run_step, small, max(limit, _LARGE_FILES_AT_ONCE))
    run_each(run_step, large, _LARGE_FILES_AT_ONCE)

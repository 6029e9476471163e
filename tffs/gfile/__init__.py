"""The `tf.io.gfile` API, without TensorFlow. docs/migration.md lists the differences."""

import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from tffs import errors
from tffs.core import paths
from tffs.core.backend import ABSENT, WriteOptions, find_stat
from tffs.core.paths import PathArgument
from tffs.core.stat import Stat
from tffs.gfile import patterns
from tffs.gfile.file import GFile
from tffs.operations import delete, file_copy, search, tree_copy
from tffs.operations.copy_plans import Operand, plan
from tffs.storage import get_storage

__all__ = [
    "GFile",
    "copy",
    "exists",
    "get_registered_schemes",
    "glob",
    "isdir",
    "join",
    "listdir",
    "makedirs",
    "mkdir",
    "remove",
    "rename",
    "rmtree",
    "stat",
    "walk",
]


class FileStatistics(NamedTuple):
    length: int
    mtime_nsec: int
    is_directory: bool


def _url(path: PathArgument) -> str:
    if not paths.text_of(path):
        raise errors.NotFoundError("''", "the path is empty")
    return paths.resolve_own(path)


def _stat(path: PathArgument) -> Stat:
    return get_storage().backend(url := _url(path)).stat(url)


def _find(path: PathArgument) -> Stat | None:
    try:
        return _stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def exists(path: PathArgument) -> bool:
    return _find(path) is not None


def isdir(path: PathArgument) -> bool:
    found = _find(path)
    return found is not None and found.is_dir


def stat(path: PathArgument) -> FileStatistics:
    found = _stat(path)
    return FileStatistics(found.size, found.mtime_ns, found.is_dir)


def _bare_name(entry: Stat) -> str:
    return paths.basename(entry.url) + "/" * (entry.is_dir and paths.is_gcs(entry.url))


def listdir(path: PathArgument) -> list[str]:
    """Bare names. On GCS, those of folders end in a slash."""
    url = _url(path)
    try:
        return sorted(map(_bare_name, get_storage().backend(url).list(url)))
    except NotADirectoryError:
        raise errors.NotFoundError(url, "it is not a folder") from None


def walk(
    top: PathArgument, topdown: bool = True, onerror: Callable[[OSError], object] | None = None
) -> Iterator[tuple[str, list[str], list[str]]]:
    def handle(error: OSError) -> None:
        if onerror:
            onerror(error)
        elif not isinstance(error, FileNotFoundError | NotADirectoryError):
            raise error

    if not (given := paths.text_of(top)):
        return
    url = _url(top)
    for folder, folders, files in search.walk(get_storage(), url, topdown=topdown, on_error=handle):
        names = [_bare_name(entry) for entry in folders]
        shown = (
            given if folder == url else posixpath.join(given, folder[len(paths.join(url, "")) :])
        )
        yield shown, names, [_bare_name(entry) for entry in files]
        kept = set(names)  # The caller may have pruned them, as with os.walk.
        folders[:] = [entry for entry in folders if _bare_name(entry) in kept]


def glob(pattern: PathArgument | Iterable[PathArgument]) -> list[str]:
    """The matches, spelt as the pattern is. `*` and `**` both stop at a slash."""
    if not isinstance(pattern, str | bytes | os.PathLike):
        return [name for each in pattern for name in glob(each)]
    text = paths.text_of(pattern)
    magic = re.search(f"[{re.escape(patterns.MAGIC)}]", text)
    if magic is None:
        return [text] if exists(text) else []
    # Resolved apart, since the working directory's own name may look like a pattern.
    shown = text[: text.rfind("/", 0, magic.start()) + 1]
    root, rest = _url(shown or "."), text[len(shown) :]
    found = search.match_below(
        get_storage(), root, rest.rstrip("/"), patterns.translate, magic=patterns.MAGIC, deep=False
    )
    wanted = [entry for entry in found if entry.is_dir or not text.endswith("/")]
    return sorted({shown + entry.url[len(paths.join(root, "")) :] for entry in wanted})


def mkdir(path: PathArgument) -> None:
    """A folder that exists is no error."""
    try:
        get_storage().backend(url := _url(path)).create_dir(url)
    except FileExistsError:
        if not isdir(path):
            raise


def makedirs(path: PathArgument) -> None:
    if paths.text_of(path):
        get_storage().backend(url := _url(path)).create_dirs(url)


def remove(path: PathArgument) -> None:
    get_storage().backend(url := _url(path)).delete_file(url)


def rmtree(path: PathArgument) -> None:
    """Delete a tree or a file. A link is unlinked and never followed."""
    try:
        delete.delete_tree(get_storage(), url := _url(path))
    except NotADirectoryError:
        raise errors.NotFoundError(url) from None


def _existing_target(url: str, overwrite: bool) -> Stat | None:
    found = None
    with suppress(PermissionError):  # Who may only create objects can still write one.
        found = find_stat(get_storage().backend(url), url)
    if found and not overwrite:
        raise errors.AlreadyExistsError(url)
    return found


def copy(src: PathArgument, dst: PathArgument, overwrite: bool = False) -> None:
    url, target = _url(src), _url(dst)
    if paths.is_local(url) != paths.is_local(target) and isdir(target):
        target = paths.join(target, paths.basename(url))
    found, source = _existing_target(target, overwrite), _stat(url)
    if found and found.is_dir:
        raise errors.IsDirectoryError(target)
    file_copy.copy_file(get_storage(), source, target, WriteOptions(None if overwrite else ABSENT))


def rename(src: PathArgument, dst: PathArgument, overwrite: bool = False) -> None:
    """Move a file or a folder. With `overwrite`, a folder may replace an empty one."""
    storage, target = get_storage(), _url(dst)
    found = _existing_target(target, overwrite)
    source = search.stat_entry(storage, _url(src))
    options = WriteOptions(None if overwrite else ABSENT)
    if source.url == target:
        return
    if paths.is_local(source.url) and paths.is_local(target):
        storage.posix.rename(source, target, overwrite=overwrite)
    elif found and found.is_dir != source.is_dir:
        raise (errors.IsDirectoryError if found.is_dir else errors.NotDirectoryError)(target)
    elif not source.is_dir:
        file_copy.move_file(storage, source, target, options)
    elif found and listdir(target):
        raise errors.FailedPreconditionError(target, "the folder is not empty")
    else:
        steps = plan(storage, Operand(source.url, has_slash=True), Operand(target), recursive=True)
        tree_copy.move(storage, steps, options)


def join(path: PathArgument, *paths: PathArgument) -> str:
    return posixpath.join(*map(_text_of, (path, *paths)))


_text_of = paths.text_of


def get_registered_schemes() -> list[str]:
    return ["", "file", "gcs", "gs", "tffs"]

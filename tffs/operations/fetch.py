"""`tffs.fetch`: a local folder that holds one state of a remote one."""

from collections.abc import Iterable
from contextlib import closing
from fnmatch import fnmatchcase
from pathlib import Path

from tffs.cache.disk.entries import Entry, Key
from tffs.cache.disk.snapshots import Snapshot
from tffs.cache.disk.store import DiskCache
from tffs.core import paths
from tffs.core.stat import Stat
from tffs.core.statuses import from_os_error
from tffs.errors import AbortedError, InvalidArgumentError, NotFoundError, StatusError
from tffs.operations import search
from tffs.operations.cached_reads import cache_failure, key_of
from tffs.operations.copy_plans import Step, below
from tffs.operations.file_copy import SMALL_FILE, pieces
from tffs.operations.operands import Operand
from tffs.operations.progress import ProgressArgument, one_at_a_time, reporting
from tffs.operations.tree_copy import run_by_size
from tffs.options import StorageOptions
from tffs.runtime.random_access import Progress
from tffs.runtime.signals import shielded
from tffs.runtime.workers import run_each
from tffs.storage import Storage, get_storage

Globs = str | Iterable[str] | None

_ATTEMPTS = 5


def fetch(
    url: paths.PathArgument,
    include: Globs = None,
    exclude: Globs = None,
    *,
    progress: ProgressArgument = False,
    storage_options: StorageOptions = None,
) -> Path:
    """Download a folder or a file into this machine's disk cache, and return its local path.

    Each call asks the server which versions are current, downloads only those that the cache
    lacks, and checks the rest. Processes that ask at once share one download. The cache is in
    `disk_cache_dir`, or else in `~/.cache/tffs`.

    Args:
        url: A folder or a file. A local path with no filter is returned as it is.
        include: Take only the files whose names below `url` match one of these globs, in which
            `*` also matches a slash. A folder's name and a slash stands for all that is in it.
        exclude: Leave out the files that match one of these.
        progress: True for a bar on standard error, or a function to tell each further number
            of bytes done.
        storage_options: Settings, as a mapping or a `tffs.Options`.

    Returns:
        A path to read-only files. They are not evicted while the returned object lives.

    Raises:
        NotFoundError: Nothing is at `url`, or no file passes the filters.
        ResourceExhaustedError: The files do not fit the disk or `disk_cache_max_size`.
        AbortedError: The files changed during each of several attempts.
        DataLossError: The bytes received do not match the stored checksum.

    Example:
        ```python
        folder = tffs.fetch("gs://bucket/llama", exclude=["*.bin", "original/"])
        llm = vllm.LLM(str(folder))
        ```
    """
    source = Operand(paths.resolve_own(url), paths.names_folder(url))
    storage = get_storage(storage_options)
    filters = _globs("include", include), _globs("exclude", exclude)
    if filters == (None, None) and (path := storage.backend(source.url).local_path(source.url)):
        search.stat_operand(storage, source)
        return Path(path)
    for _ in range(_ATTEMPTS):
        try:
            return _fetch_once(storage, source, *filters, progress)
        except AbortedError:
            continue
        except StatusError:
            raise
        except OSError as error:
            cause = OSError(error.errno, cache_failure(storage, error))
            raise from_os_error(source.url, cause) from error
    raise AbortedError(source.url, "it changed every time it was being fetched")


def _globs(name: str, given: Globs) -> list[str] | None:
    if given is None:
        return None
    globs = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(glob, str) for glob in globs):
        raise InvalidArgumentError(name, f"must be a glob or a list of globs, not {given!r}")
    return [f"{glob}*" if glob.endswith("/") else glob for glob in globs]


def _choose(
    storage: Storage, top: Stat, include: list[str] | None, exclude: list[str] | None
) -> list[Stat]:
    start = len(paths.join(top.url if top.is_dir else paths.parent(top.url), ""))

    def matches(file: Stat, globs: list[str]) -> bool:
        return any(fnmatchcase(file.url[start:], glob) for glob in globs)

    found = search.find(storage, top.url) if top.is_dir else [top]
    files = [file for file in found if not file.is_dir]
    chosen = [it for it in files if include is None or matches(it, include)]
    if chosen := [it for it in chosen if not matches(it, exclude or [])]:
        return sorted(chosen, key=lambda file: file.url)
    cause = f"none of its {len(files):,} files passes the filters" if files else "it holds no file"
    raise NotFoundError(top.url, cause)


def _versions(files: Iterable[Stat]) -> list[tuple[str, str]]:
    return [(file.url, file.version) for file in files]


@shielded
def _fetch_once(
    storage: Storage,
    source: Operand,
    include: list[str] | None,
    exclude: list[str] | None,
    progress: ProgressArgument,
) -> Path:
    """AbortedError if the files change meanwhile."""
    backend, changed = storage.backend(source.url), AbortedError(source.url)
    backend.invalidate_all()
    top = search.stat_operand(storage, source)
    listed = _choose(storage, top, include, exclude)
    try:
        # A listing needs no permission to read, and may lack the checksums.
        files = run_each(backend.stat_file, [it.url for it in listed], backend.file_concurrency)
    except FileNotFoundError:
        raise changed from None
    if _versions(files) != _versions(listed):
        raise changed

    cache = DiskCache(storage.options.disk_cache_dir, storage.options.disk_cache_max_size)
    keys = {file.url: key_of(storage, file) for file in files}
    snapshot = Snapshot(cache.layout, top.url, keys.values())
    try:
        base = paths.parent(top.url)
        [result] = below(storage, [top], base, str(snapshot.folder))
        steps = below(storage, files, base, str(snapshot.folder))
        cache.make_room(keys.values())
        with reporting(progress, "Fetching", sum(file.size for file in files)) as bar:
            report = one_at_a_time(bar)

            def place(step: Step) -> bool:
                key = keys[step.source.url]
                entry, was_cached = _sound_entry(storage, cache, step.source, key, report)
                with closing(entry):
                    snapshot.link(entry, Path(step.target))
                return was_cached

            was_warm = all(run_by_size(storage, place, steps, backend.file_concurrency))
        if top.is_dir and not was_warm:
            backend.invalidate_all()
            if _versions(_choose(storage, top, include, exclude)) != _versions(files):
                raise changed
    except BaseException:
        snapshot.release()  # The traceback would keep it held.
        raise
    return snapshot.holding(result.target)


def _sound_entry(
    storage: Storage, cache: DiskCache, file: Stat, key: Key, report: Progress
) -> tuple[Entry, bool]:
    """The file's entry, and whether it was there already."""
    if entry := cache.find(key):
        try:
            entry.verify()
        except OSError as error:
            with closing(entry):
                if isinstance(error, StatusError):
                    raise
                cache.discard(entry)
        else:
            report(file.size)
            return entry, True
    reported = 0

    def watch(size: int, _: Entry | None = None) -> None:
        nonlocal reported
        report(max(size - reported, 0))
        reported = max(size, reported)

    # Room was made for all. Other processes may have taken it, but counting again for each
    # small file would take quadratic time.
    with closing(pieces(storage, file)) as content:
        entry = cache.obtain(key, content, watch, has_room=file.size <= SMALL_FILE)
    watch(file.size)
    return entry, False

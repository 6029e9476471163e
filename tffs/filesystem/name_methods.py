"""The filesystem's methods that only look at names."""

from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from typing import Any

from fsspec.utils import tokenize

from tffs.backends.gcs.buckets import list_buckets
from tffs.backends.gcs.resources import timestamp
from tffs.core import paths
from tffs.core.backend import find_stat
from tffs.core.paths import PathArgument
from tffs.core.stat import Stat
from tffs.errors import NotDirectoryError, NotFoundError
from tffs.filesystem.base import Base, Info
from tffs.operations import patterns, search
from tffs.runtime.workers import run_each


class Listing(Base):
    def _stat(self, path: PathArgument) -> Stat:
        if self._is_top(path):
            return Stat(paths.GCS, is_dir=True)
        url = self._url(path)
        return self._storage.backend(url).stat(url)

    def _find_stat(self, path: PathArgument) -> Stat | None:
        """None for NOT_FOUND alone: an outage or a refusal is not an absence."""
        try:
            return self._stat(path)
        except (FileNotFoundError, NotDirectoryError):
            return None

    def _refresh(self, arguments: dict[str, Any]) -> None:
        if arguments.get("refresh"):
            self.invalidate_cache()
        self._refuse(arguments)

    def _listed(self, entries: Iterable[Stat], detail: bool) -> list[str] | dict[str, Info]:
        # Where a name is both, the file comes last and so wins, as in `info`.
        ordered = sorted(entries, key=lambda entry: (entry.url, not entry.is_dir))
        by_name = {self._name(entry.url): entry for entry in ordered}
        if detail:
            return {name: self._describe(entry) for name, entry in by_name.items()}
        return list(by_name)

    def info(self, path: PathArgument, **kwargs: Any) -> Info:
        self._refresh(kwargs)
        return self._describe(self._stat(path))

    def exists(self, path: PathArgument, **kwargs: Any) -> bool:
        self._refresh(kwargs)
        return self._find_stat(path) is not None

    def lexists(self, path: PathArgument, **kwargs: Any) -> bool:
        try:
            return self._is_top(path) or bool(search.stat_entry(self._storage, self._url(path)))
        except (FileNotFoundError, NotDirectoryError):
            return False

    def isfile(self, path: PathArgument) -> bool:
        found = self._find_stat(path)
        return found is not None and not found.is_dir

    def isdir(self, path: PathArgument) -> bool:
        found = self._find_stat(path)
        return found is not None and found.is_dir

    def sizes(self, paths: list[PathArgument]) -> list[int]:
        limit = self._storage.file_concurrency(map(self._url, paths))
        return run_each(lambda path: self._stat(path).size, paths, limit)

    def modified(self, path: PathArgument) -> datetime:
        return datetime.fromtimestamp(self._stat(path).mtime_ns / 1e9, UTC)

    def created(self, path: PathArgument) -> datetime:
        details = self._stat(path).details
        return datetime.fromtimestamp(
            details.get("created") or timestamp(details.get("timeCreated")), UTC
        )

    def checksum(self, path: PathArgument) -> int:
        """A number that changes when the content does: on GCS, the content's CRC32C."""
        stat = self._stat(path)
        return int(tokenize(stat.version), 16) if stat.crc32c is None else stat.crc32c

    def ukey(self, path: PathArgument) -> str:
        stat = self._stat(path)
        return str(tokenize(stat.url, stat.version))

    def ls(self, path: PathArgument, detail: bool = False, **kwargs: Any) -> list[Any]:
        prefix = kwargs.pop("prefix", "")
        self._refresh(kwargs)
        if self._is_top(path):
            entries = list_buckets(self._storage.gcs.api)
        else:
            url = self._url(path)
            try:
                entries = list(self._storage.backend(url).list(url, prefix=prefix))
            except NotDirectoryError:
                entries = [self._stat(path)]
        entries.sort(key=lambda entry: entry.url)
        return [self._describe(entry) if detail else self._name(entry.url) for entry in entries]

    def _below(self, url: str, maxdepth: int | None, withdirs: bool, prefix: str) -> list[Stat]:
        try:
            found = search.find(self._storage, url, maxdepth, prefix)
        except NotDirectoryError:
            file = find_stat(self._storage.backend(url), url)
            return [file] if file else []
        if withdirs:
            return [Stat(url, is_dir=True), *found] if found or not prefix else []
        return [entry for entry in found if not entry.is_dir]

    def find(
        self,
        path: PathArgument,
        maxdepth: int | None = None,
        withdirs: bool = False,
        detail: bool = False,
        **kwargs: Any,
    ) -> Any:
        prefix = kwargs.pop("prefix", "")
        self._refresh(kwargs)
        try:
            return self._listed(self._below(self._url(path), maxdepth, withdirs, prefix), detail)
        except FileNotFoundError:
            return self._listed([], detail)

    def du(
        self,
        path: PathArgument,
        total: bool = True,
        maxdepth: int | None = None,
        withdirs: bool = False,
        **kwargs: Any,
    ) -> int | dict[str, int]:
        self._refresh(kwargs)
        entries = self._below(self._url(path), maxdepth, withdirs, "")
        if total:
            return sum(entry.size for entry in entries)
        return {self._name(entry.url): entry.size for entry in entries}

    def walk(
        self,
        path: PathArgument,
        maxdepth: int | None = None,
        topdown: bool = True,
        on_error: str | Callable[[OSError], object] = "omit",
        **kwargs: Any,
    ) -> Iterator[tuple[str, Any, Any]]:
        """`on_error="omit"` passes over a missing folder, and over no other failure."""
        detail, url = kwargs.pop("detail", False), self._url(path)
        self._refresh(kwargs)
        search.check_depth(url, maxdepth)

        def handle(error: OSError) -> None:
            if callable(on_error):
                on_error(error)
            elif on_error == "raise" or not isinstance(error, NotFoundError | NotDirectoryError):
                raise error

        def named(entries: list[Stat]) -> Any:
            if detail:
                return {paths.basename(entry.url): self._describe(entry) for entry in entries}
            return [paths.basename(entry.url) for entry in entries]

        levels = search.walk(
            self._storage, url, topdown=topdown, maxdepth=maxdepth, on_error=handle
        )
        for folder, folders, files in levels:
            names = named(folders)
            yield self._name(folder), names, named(files)
            kept = set(names)  # The caller may have pruned them, as with os.walk.
            folders[:] = [entry for entry in folders if paths.basename(entry.url) in kept]

    def glob(self, path: PathArgument, maxdepth: int | None = None, **kwargs: Any) -> Any:
        detail, withdirs = kwargs.pop("detail", False), kwargs.pop("withdirs", True)
        self._refresh(kwargs)
        pattern, only_folders = self._operand(path)
        found = patterns.glob(self._storage, pattern, maxdepth)
        wanted = [it for it in found if (withdirs if it.is_dir else not only_folders)]
        return self._listed(wanted, detail)

    def expand_path(
        self, path: Any, recursive: bool = False, maxdepth: int | None = None, **kwargs: Any
    ) -> list[str]:
        given = path if isinstance(path, list | tuple | set) else [path]

        def expand(url: str) -> list[str]:
            search.check_depth(url, maxdepth)
            if not (recursive or patterns.has_magic(url)):
                return [url]
            try:
                entries, matched = patterns.match(self._storage, url, maxdepth)
            except FileNotFoundError:
                return []
            if recursive:
                entries = patterns.with_contents(self._storage, entries, maxdepth, matched=matched)
            return [entry.url for entry in entries]

        urls = [self._url(each) for each in given]
        found = run_each(expand, urls, self._storage.file_concurrency(urls))
        if names := sorted({self._name(url) for expanded in found for url in expanded}):
            return names
        raise NotFoundError(", ".join(urls[:3]), "nothing matches")

"""The filesystem's methods that read, write, create and delete."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tffs.backends.gcs import buckets, signed_urls
from tffs.core import paths
from tffs.core.backend import flat_bytes
from tffs.core.paths import PathArgument
from tffs.core.statuses import os_errors
from tffs.errors import (
    AlreadyExistsError,
    InvalidArgumentError,
    NotDirectoryError,
    UnimplementedError,
)
from tffs.files.modes import open_file
from tffs.filesystem.async_methods import Awaiting
from tffs.filesystem.copy_methods import Copying, Paths
from tffs.filesystem.range_file import RangeFile
from tffs.operations import delete, patterns
from tffs.operations.contents import Slice, fetch, fetch_all
from tffs.runtime.workers import run_each


class TffsFileSystem(Awaiting, Copying):
    """GCS as `bucket/key` and the local disk as `/path`. It takes the fields of `tffs.Options`."""

    def open(
        self,
        path: PathArgument,
        mode: str = "rb",
        block_size: int | str | None = None,
        cache_options: object = None,
        compression: str | None = None,
        *,
        encoding: str | None = None,
        errors: str | None = None,
        newline: str | None = None,
        autocommit: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        """As `tffs.open`. `block_size` is the least that a sequential reader reads ahead."""

        def defer(file: Any) -> None:
            self.transaction.files.append(file)

        file = open_file(
            self._storage,
            self._url(path),
            mode,
            self._write_options(kwargs),
            encoding=encoding,
            errors=errors,
            newline=newline,
            compression=compression,
            block_size=None if block_size == "default" else block_size,  # type: ignore[arg-type]
            defer=defer if (self._intrans if autocommit is None else not autocommit) else None,
        )
        file.fs = self
        return file

    def _open(
        self,
        path: PathArgument,
        mode: str = "rb",
        block_size: int | None = None,
        autocommit: bool = True,
        **kwargs: Any,
    ) -> Any:
        """For fsspec's wrapping filesystems, which commit deferred files themselves."""
        url, options = self._url(path), self._write_options(kwargs)
        if mode == "rb" and kwargs.get("cache_type") == "none":
            file = self._storage.backend(url).open_random_access(url)
            return RangeFile(self, self._name(url), file, block_size)
        defer = None if autocommit else lambda file: None
        return open_file(self._storage, url, mode, options, block_size=block_size, defer=defer)

    def cat_file(
        self, path: PathArgument, start: int | None = None, end: int | None = None, **kwargs: Any
    ) -> bytes:
        self._refuse(kwargs)
        return fetch(self._storage, Slice(self._url(path), start, end))

    def cat_ranges(
        self,
        paths: Sequence[PathArgument],
        starts: Sequence[int | None] | int | None,
        ends: Sequence[int | None] | int | None,
        max_gap: int | None = None,
        on_error: str = "return",
        **kwargs: Any,
    ) -> list[Any]:
        """Near ranges share a request whatever `max_gap` says."""
        self._refuse(kwargs)
        if isinstance(paths, str):
            raise TypeError("cat_ranges takes a list of paths")
        firsts, lasts = (
            list(it) if isinstance(it, Iterable) else [it] * len(paths) for it in (starts, ends)
        )
        if not len(paths) == len(firsts) == len(lasts):
            raise InvalidArgumentError("cat_ranges", "paths, starts and ends differ in length")
        urls = {path: self._url(path) for path in set(paths)}
        slices = [
            Slice(urls[path], *span) for path, *span in zip(paths, firsts, lasts, strict=True)
        ]
        return fetch_all(self._storage, slices, keep_going=on_error == "return")

    def cat(
        self,
        path: Paths,
        recursive: bool = False,
        on_error: str = "raise",
        start: int | None = None,
        end: int | None = None,
        **kwargs: Any,
    ) -> Any:
        """`on_error="omit"` leaves out missing files, and raises any other failure."""
        maxdepth = kwargs.pop("maxdepth", None)
        self._refuse(kwargs)
        is_many = isinstance(path, list | tuple | set)
        given = [self._url(each) for each in (path if is_many else [path])]  # type: ignore[arg-type, union-attr]

        def expand(url: str) -> list[str]:
            try:
                entries, matched = patterns.match(self._storage, url, maxdepth)
            except FileNotFoundError:
                return [url]
            if recursive:
                entries = patterns.with_contents(self._storage, entries, maxdepth, matched=matched)
            return [it.url for it in entries if not (it.is_dir and (matched or recursive))]

        unsure = [url for url in given if recursive or patterns.has_magic(url)]
        found = run_each(expand, unsure, self._storage.file_concurrency(unsure))
        expanded = dict(zip(unsure, found, strict=True))
        urls = list(dict.fromkeys(it for url in given for it in expanded.get(url, [url])))
        if not is_many and urls == given:
            return fetch(self._storage, Slice(urls[0], start, end))
        slices = [Slice(url, start, end) for url in urls]
        results = fetch_all(self._storage, slices, keep_going=on_error != "raise")
        contents = {}
        for url, result in zip(urls, results, strict=True):
            if isinstance(result, bytes) or on_error == "return":
                contents[self._name(url)] = result
            elif not isinstance(result, FileNotFoundError | IsADirectoryError | NotDirectoryError):
                raise result
        return contents

    def head(self, path: PathArgument, size: int = 1024) -> bytes:
        return self.cat_file(path, 0, size)

    def tail(self, path: PathArgument, size: int = 1024) -> bytes:
        return self.cat_file(path, -size, None if size else 0)

    def pipe_file(
        self, path: PathArgument, value: Any, mode: str = "overwrite", **kwargs: Any
    ) -> None:
        """Write a whole file, creating the folders above it."""
        url, options = self._url(path), self._copy_options({"mode": mode, **kwargs})
        view, backend = memoryview(value), self._storage.backend(url)
        backend.ensure_parent(url)
        if self._intrans:
            defer = self.transaction.files.append
            with open_file(self._storage, url, "wb", options, defer=defer) as file:
                file.write(view)
        else:
            with backend.open_writable(url, options) as writer:
                writer.write(flat_bytes(view), borrow=True)

    def pipe(self, path: Any, value: Any = None, **kwargs: Any) -> None:
        contents = path if isinstance(path, Mapping) else {path: value}
        limit = self._storage.file_concurrency(map(self._url, contents))
        run_each(lambda item: self.pipe_file(*item, **kwargs), contents.items(), limit)

    def touch(self, path: PathArgument, truncate: bool = True, **kwargs: Any) -> None:
        """Without `truncate`, a file that exists keeps its content and gets a new time."""
        try:
            self.pipe_file(path, b"", "overwrite" if truncate else "create", **kwargs)
        except FileExistsError:
            self._storage.backend(url := self._url(path)).touch(url)

    def mkdir(self, path: PathArgument, create_parents: bool = True, **kwargs: Any) -> None:
        """Given a bucket's name alone, create that bucket. No other call creates one."""
        url, location = self._url(path), kwargs.pop("location", None)
        mode = kwargs.pop("mode", 0o777)
        self._refuse(kwargs)
        if paths.is_gcs(url) and not paths.split_gcs(url)[1]:
            buckets.create_bucket(self._storage.gcs.api, url, location)
            return
        backend = self._storage.backend(url)
        if create_parents:
            backend.ensure_parent(url)
        backend.create_dir(url)
        if paths.is_local(url) and mode != 0o777:
            with os_errors(url):
                os.chmod(url, os.stat(url).st_mode & (mode | 0o7000))

    def makedirs(self, path: PathArgument, exist_ok: bool = False) -> None:
        if exist_ok and self._is_top(path):
            return
        url = self._url(path)
        backend = self._storage.backend(url)
        if not exist_ok:
            backend.ensure_parent(url)
            backend.create_dir(url)
            return
        try:
            backend.create_dirs(url)
        except NotDirectoryError:
            if self.isfile(url):
                raise AlreadyExistsError(url, "it is a file") from None
            raise

    def rmdir(self, path: PathArgument) -> None:
        """Delete an empty folder or bucket."""
        self._storage.backend(url := self._url(path)).delete_dir(url)

    def rm_file(self, path: PathArgument) -> None:
        self._storage.backend(url := self._url(path)).delete_file(url)

    def rm(
        self, path: Paths, recursive: bool = False, maxdepth: int | None = None, **kwargs: Any
    ) -> None:
        self._refuse(kwargs)
        given = path if isinstance(path, list | tuple | set) else [path]
        urls = [self._url(each) for each in given]  # type: ignore[arg-type]
        delete.delete_matches(self._storage, urls, recursive=recursive, maxdepth=maxdepth)

    def sign(self, path: PathArgument, expiration: float = 100, **kwargs: Any) -> str:
        """A V4 signed URL. Keywords go to google-cloud-storage's `generate_signed_url`."""
        url = self._url(path)
        if paths.is_local(url):
            raise UnimplementedError(url, "only a GCS object has a signed URL")
        return signed_urls.sign(self._storage.gcs.api, url, expiration, **kwargs)

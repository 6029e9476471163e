"""The filesystem's methods that read, write, create and delete."""

from collections.abc import Iterable, Mapping, Sequence
from contextvars import copy_context
from typing import IO, TYPE_CHECKING, Any, BinaryIO, Literal, TextIO, overload

from tffs.core.backend import WriteOptions, flat_bytes
from tffs.core.paths import PathArgument
from tffs.errors import AlreadyExistsError, InvalidArgumentError, NotDirectoryError
from tffs.files.modes import open_file
from tffs.filesystem.async_methods import AsyncMethods
from tffs.filesystem.base import ON_ERROR, Info, Paths, check_choice, each_path, is_many
from tffs.filesystem.copy_methods import Copying
from tffs.filesystem.range_file import RangeFile
from tffs.filesystem.spellings import Generation, Name
from tffs.filesystem.transaction import Transaction
from tffs.operations import delete, patterns
from tffs.operations.contents import Slice, fetch, fetch_all
from tffs.operations.operands import Operand
from tffs.runtime.workers import run_each

if TYPE_CHECKING:
    from _typeshed import OpenBinaryMode, OpenTextMode, ReadableBuffer

_ABSENCES = (FileNotFoundError, IsADirectoryError, NotADirectoryError)


class TffsFileSystem(AsyncMethods, Copying):
    """GCS as `bucket/key` and the local disk as `/path`, for fsspec. Threads may share one.

    A name that ends in a slash is always a folder. A keyword that a method does not know is
    refused, except for fsspec's hints on caching and batching, which change no result.

    Args:
        version_aware: Read `bucket/key#123` and `bucket/key?generation=123` as that generation.
        anon: The same as `token="anon"`.
        asynchronous: Have fsspec use the coroutines, such as `_cat_file`.
        **options: The fields of `tffs.Options`, and defaults for `open`'s `block_size`,
            `encoding`, `errors` and `newline`.

    Raises:
        ValueError: An option is unknown or out of range.

    Example:
        ```python
        fs = fsspec.filesystem("tffs", retry_timeout=600)
        fs.pipe("bucket/key", b"data")
        ```
    """

    @overload
    def open(
        self, path: PathArgument, mode: "OpenBinaryMode" = ..., *args: Any, **kwargs: Any
    ) -> BinaryIO: ...
    @overload
    def open(
        self, path: PathArgument, mode: "OpenTextMode", *args: Any, **kwargs: Any
    ) -> TextIO: ...
    @overload
    def open(self, path: PathArgument, mode: str, *args: Any, **kwargs: Any) -> IO[Any]: ...
    def open(
        self,
        path: PathArgument,
        mode: str = "rb",
        block_size: int | Literal["default"] | None = None,
        cache_options: object = None,
        compression: str | None = None,
        *,
        encoding: str | None = None,
        errors: str | None = None,
        newline: str | None = None,
        autocommit: bool | None = None,
        generation: Generation = None,
        **kwargs: Any,
    ) -> IO[Any]:
        """Open a file, with the guarantees of `tffs.open`.

        Args:
            path: The file.
            mode: As for the built-in `open`, but binary by default.
            block_size: The least that a sequential reader reads ahead.
            cache_options: Taken for fsspec's sake. tffs has its own cache.
            compression: An fsspec codec's name, or "infer".
            encoding: For text. The default is UTF-8.
            errors: For text, as for the built-in.
            newline: For text, as for the built-in.
            autocommit: With False, only the file's `commit()` publishes. With True, its `close()`
                does, even in a transaction.
            generation: Read this generation of an object, live or not.
            **kwargs: `content_type`, `metadata` and `if_generation_match`, as for `pipe_file`.

        Returns:
            A Python file, with the attributes of fsspec's and gcsfs's files.

        Raises:
            FileNotFoundError: There is nothing to read.
            FileExistsError: In mode `x`, the name is taken.
            IsADirectoryError: The name is a folder's.

        Example:
            ```python
            with fs.open("bucket/log.txt", "a") as file:
                file.write("one more line\\n")
            ```
        """
        settings = {"encoding": encoding, "errors": errors, "newline": newline}
        if "b" not in str(mode):
            settings = {
                name: self._open_defaults[name] if value is None else value
                for name, value in settings.items()
            }
        if block_size in (None, "default"):
            block_size = self._open_defaults["block_size"]
        is_read = not set(str(mode)) - set("rbt")
        name = (
            self._readable(path, generation)
            if is_read
            else Name(self._target_file(path, generation))
        )
        transaction = None if is_read else self._deferral(name.url, autocommit)
        file: IO[Any] = self._open_file(
            name,
            mode,
            self._write_options(kwargs),
            block_size=block_size,
            compression=compression,
            defer=transaction and transaction.add,
            **settings,
        )
        return file

    def _readable(self, path: PathArgument, generation: Generation = None) -> Name:
        return self._file(path, generation)

    def _deferral(self, url: str, autocommit: bool | None) -> Transaction | None:
        if autocommit is None:
            return self._transactions.for_write(url)
        return None if autocommit else self.transaction

    def _open_file(self, name: Name, mode: str, options: WriteOptions, **settings: Any) -> Any:
        file: Any = open_file(
            self._storage, name.url, mode, options, generation=name.generation, **settings
        )
        for layer in {file, getattr(file, "buffer", file)}:
            layer.fs, layer.autocommit = self, not settings["defer"]
            if settings["block_size"]:
                layer.blocksize = settings["block_size"]
        return file

    def _open(
        self,
        path: PathArgument,
        mode: str = "rb",
        block_size: int | None = None,
        autocommit: bool = True,
        generation: Generation = None,
        **kwargs: Any,
    ) -> Any:
        """For fsspec's wrapping filesystems, which commit deferred files themselves."""
        name = self._file(path, generation) if mode == "rb" else Name(self._target_file(path))
        options = self._write_options(kwargs)
        if mode == "rb" and kwargs.get("cache_type") == "none":
            file = self._backend(name.url).open_random_access(name.url, known=self._pin(name))
            return RangeFile(self, self._spelt(name), file, block_size)
        defer = None if autocommit else lambda file: None
        return self._open_file(name, mode, options, block_size=block_size, defer=defer)

    def cat_file(
        self, path: PathArgument, start: int | None = None, end: int | None = None, **kwargs: Any
    ) -> bytes:
        """Read a file, or a range of it.

        Args:
            path: The file, never taken for a pattern.
            start: As in a slice, so it may be negative.
            end: As in a slice.
            **kwargs: `generation` reads that generation of an object.

        Returns:
            The bytes.

        Raises:
            FileNotFoundError: Nothing is there.
            DataLossError: The checksum of a whole file did not match.

        Example:
            ```python
            footer = fs.cat_file("bucket/table.parquet", -8)
            ```
        """
        return fetch(self._storage, self._slice(path, start, end, kwargs))

    def cat_ranges(
        self,
        paths: Sequence[PathArgument],
        starts: Sequence[int | None] | int | None,
        ends: Sequence[int | None] | int | None,
        max_gap: int | None = None,
        on_error: str = "return",
        **kwargs: Any,
    ) -> list[bytes | OSError]:
        """Read many ranges at once. Those of one file all come from one version of it.

        Args:
            paths: The file of each range.
            starts: The start of each, or one for all.
            ends: The end of each, or one for all.
            max_gap: Taken for fsspec's sake. Near ranges always share a request.
            on_error: "return" puts a failure in its range's place, and "raise" raises it.
            **kwargs: fsspec's hints.

        Returns:
            The bytes of each range, in order.

        Raises:
            ValueError: The lists differ in length.

        Example:
            ```python
            head, tail = fs.cat_ranges(["bucket/key"] * 2, [0, -4], [4, None])
            ```
        """
        self._refuse(kwargs)
        check_choice("on_error", on_error, ("return", "raise"))
        if isinstance(paths, str | bytes):
            raise TypeError("cat_ranges takes a list of paths")
        firsts, lasts = (
            list(it) if isinstance(it, Iterable) else [it] * len(paths) for it in (starts, ends)
        )
        if not len(paths) == len(firsts) == len(lasts):
            raise InvalidArgumentError("cat_ranges", "paths, starts and ends differ in length")
        ranges = list(zip(paths, firsts, lasts, strict=True))
        return self._fetch_all(ranges, keep_going=on_error == "return")

    def _fetch_all(
        self,
        ranges: Sequence[tuple[PathArgument, int | None, int | None]],
        *,
        keep_going: bool,
    ) -> list[bytes | OSError]:
        def locate(path: PathArgument) -> Slice | OSError:
            try:
                return self._slice(path, None, None, {})
            except _ABSENCES as error:
                if keep_going:
                    return error
                raise

        distinct = list({path for path, _, _ in ranges})
        found = self._for_each(locate, distinct) if self.version_aware else map(locate, distinct)
        files = dict(zip(distinct, found, strict=True))
        slices = [
            file._replace(start=start, end=end)
            for path, start, end in ranges
            if isinstance(file := files[path], Slice)
        ]
        results = iter(fetch_all(self._storage, slices, keep_going=keep_going))
        return [
            it if isinstance(it := files[path], OSError) else next(results) for path, *_ in ranges
        ]

    def cat(
        self,
        path: Paths,
        recursive: bool = False,
        on_error: str = "raise",
        start: int | None = None,
        end: int | None = None,
        *,
        maxdepth: int | None = None,
        generation: Generation = None,
        **kwargs: Any,
    ) -> bytes | dict[str, bytes | OSError]:
        """Read one file, or many at once.

        Args:
            path: Paths or patterns. A name that exists is never taken for a pattern.
            recursive: Read all that is below each folder.
            on_error: With many, "omit" leaves out missing files and raises any other failure,
                and "return" puts each failure in its file's place.
            start: As for `cat_file`, in each file.
            end: As for `cat_file`, in each file.
            maxdepth: How many levels to go down.
            generation: Read this generation of one object.
            **kwargs: fsspec's hints.

        Returns:
            For one file's name its bytes, and otherwise a dict by path.

        Raises:
            FileNotFoundError: A file is missing, or nothing matches.

        Example:
            ```python
            configs = fs.cat("bucket/run/*.json")
            ```
        """
        self._refuse(kwargs)
        check_choice("on_error", on_error, (*ON_ERROR, "return"))
        if generation is not None:
            return self.cat_file(path, start, end, generation=generation)  # type: ignore[arg-type]

        def expand(name: Name) -> list[Name]:
            try:
                found, matched = patterns.match(self._storage, Operand(*name[:2]), maxdepth)
            except _ABSENCES:
                return [name]
            if recursive:
                found = patterns.with_contents(self._storage, found, maxdepth, matched=matched)
            return [Name(it.url) for it in found if not (it.is_dir and (matched or recursive))]

        given = [self._parse(each) for each in each_path(path)]
        unsure = [
            it for it in given if not it.generation and (recursive or patterns.has_magic(it.url))
        ]
        found = run_each(expand, unsure, self._storage.file_concurrency(it.url for it in unsure))
        expanded = dict(zip(unsure, found, strict=True))
        names = [it for name in given for it in expanded.get(name, [name])]
        spelt = list(dict.fromkeys(map(self._spelt, names)))
        if not is_many(path) and names == given:
            return self.cat_file(spelt[0], start, end)
        ranges = [(name, start, end) for name in spelt]
        results = self._fetch_all(ranges, keep_going=on_error != "raise")
        contents = {}
        for name, result in zip(spelt, results, strict=True):
            if isinstance(result, bytes) or on_error == "return":
                contents[name] = result
            elif not isinstance(result, _ABSENCES):
                raise result
        return contents

    def head(self, path: PathArgument, size: int = 1024) -> bytes:
        """Read the start of a file.

        Args:
            path: The file.
            size: How many bytes, at most.

        Returns:
            The bytes.

        Raises:
            FileNotFoundError: Nothing is there.

        Example:
            ```python
            is_zip = fs.head("bucket/key", 2) == b"PK"
            ```
        """
        return self.cat_file(path, 0, size if size >= 0 else None)

    def tail(self, path: PathArgument, size: int = 1024) -> bytes:
        """Read the end of a file.

        Args:
            path: The file.
            size: How many bytes, at most.

        Returns:
            The bytes.

        Raises:
            FileNotFoundError: Nothing is there.

        Example:
            ```python
            last_line = fs.tail("bucket/log.txt").splitlines()[-1]
            ```
        """
        if size < 0:
            raise InvalidArgumentError("size", f"must be 0 or more, not {size}")
        return self.cat_file(path, -size, None if size else 0)

    def pipe_file(
        self, path: PathArgument, value: "ReadableBuffer", mode: str = "overwrite", **kwargs: Any
    ) -> None:
        """Write a whole file, creating the folders above it.

        Args:
            path: The file.
            value: Its bytes.
            mode: "create" replaces no file.
            **kwargs: On GCS, `content_type` and a dict of `metadata`. `if_generation_match`
                replaces only that generation, and `autocommit` is as for `open`.

        Raises:
            FileExistsError: With "create", the name is taken.
            FailedPreconditionError: `if_generation_match` did not hold.

        Example:
            ```python
            fs.pipe_file("bucket/lock", b"mine", mode="create")
            ```
        """
        url = self._target_file(path, kwargs.pop("generation", None))
        transaction = self._deferral(url, kwargs.pop("autocommit", None))
        options = self._write_options({"mode": mode, **kwargs})
        view, backend = memoryview(value), self._backend(url)
        backend.ensure_parent(url)
        if transaction:
            with open_file(self._storage, url, "wb", options, defer=transaction.add) as file:
                file.write(view)
        else:
            with backend.open_writable(url, options) as writer:
                writer.write(flat_bytes(view), borrow=True)

    def pipe(
        self,
        path: "PathArgument | Mapping[Any, ReadableBuffer]",
        value: "ReadableBuffer | None" = None,
        **kwargs: Any,
    ) -> None:
        """Write one whole file, or many at once.

        Args:
            path: A file, or a dict from each file to its bytes.
            value: One file's bytes.
            **kwargs: As for `pipe_file`.

        Raises:
            ValueError: `value` is missing, or is given beside a dict.

        Example:
            ```python
            fs.pipe({"bucket/a": b"1", "bucket/b": b"2"})
            ```
        """
        if isinstance(path, Mapping) == (value is not None):
            raise InvalidArgumentError("value", "give a path and its bytes, or only a dict of them")
        contents: Mapping[Any, Any] = path if isinstance(path, Mapping) else {path: value}
        context = copy_context()  # It holds the caller's transaction.

        def write(name: PathArgument) -> None:
            context.copy().run(self.pipe_file, name, contents[name], **kwargs)

        self._for_each(write, list(contents))

    def touch(self, path: PathArgument, truncate: bool = True, **kwargs: Any) -> None:
        """Make an empty file.

        Args:
            path: The file.
            truncate: With False, a file that exists keeps its content and gets a new time.
            **kwargs: As for `pipe_file`.

        Raises:
            IsADirectoryError: The name ends in a slash.

        Example:
            ```python
            fs.touch("bucket/run/_SUCCESS")
            ```
        """
        if truncate:
            self.pipe_file(path, b"", **kwargs)
            return
        try:
            self.pipe_file(path, b"", mode="create", **{"autocommit": True} | kwargs)
        except FileExistsError:
            self._backend(url := self._url(path)).touch(url)

    def mkdir(
        self,
        path: PathArgument,
        create_parents: bool = True,
        *,
        location: str | None = None,
        mode: int = 0o777,
        **kwargs: Any,
    ) -> None:
        """Make a folder, or given a bucket's name alone, that bucket.

        A hierarchical bucket gets a real folder, and any other an empty marker object.

        Args:
            path: The folder or bucket.
            create_parents: Make the folders above it too.
            location: Where a bucket is to be.
            mode: A local folder's permissions.
            **kwargs: fsspec's hints.

        Raises:
            FileExistsError: The name is taken.

        Example:
            ```python
            fs.mkdir("new-bucket", location="europe-west4")
            ```
        """
        self._refuse(kwargs)
        backend = self._backend(url := self._url(path))
        if backend.is_bucket(url):
            backend.create_bucket(url, {"location": location})
            return
        if location is not None:
            raise InvalidArgumentError(url, "location is for a bucket, and this is a folder")
        if create_parents:
            backend.ensure_parent(url)
        backend.create_dir(url, mode)

    def makedirs(self, path: PathArgument, exist_ok: bool = False) -> None:
        """Make a folder and those above it, but never a bucket.

        Args:
            path: The folder.
            exist_ok: A folder that is there already is no error.

        Raises:
            FileExistsError: The name is taken.
            FileNotFoundError: The bucket is missing.

        Example:
            ```python
            fs.makedirs("bucket/run/logs", exist_ok=True)
            ```
        """
        if exist_ok and self._is_top(path):
            return
        backend = self._backend(url := self._url(path))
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
        """Delete an empty folder or bucket.

        Args:
            path: The folder or bucket.

        Raises:
            OSError: It is not empty.
            NotADirectoryError: It is a file.

        Example:
            ```python
            fs.rmdir("bucket/run/logs")
            ```
        """
        self._backend(url := self._url(path)).delete_dir(url)

    def rm_file(self, path: PathArgument, *, generation: Generation = None) -> None:
        """Delete one file or link.

        Args:
            path: The file, never taken for a pattern.
            generation: Delete this generation, live or not, leaving no older version of it.

        Raises:
            FileNotFoundError: Nothing is there.
            IsADirectoryError: It is a folder.

        Example:
            ```python
            fs.rm_file("bucket/key")
            ```
        """
        url, _, version = self._file(path, generation)
        if version is None:
            self._backend(url).delete_file(url)
        else:
            self._backend(url).delete_version(url, version)

    def rm(
        self,
        path: Paths,
        recursive: bool = False,
        maxdepth: int | None = None,
        *,
        generation: Generation = None,
        **kwargs: Any,
    ) -> None:
        """Delete files and folders, in parallel. Links are not followed, and a bucket is emptied.

        Args:
            path: Paths or patterns. A name that exists is never taken for a pattern.
            recursive: Delete folders too.
            maxdepth: How many levels to go down.
            generation: Delete this generation of one object.
            **kwargs: fsspec's hints.

        Raises:
            FileNotFoundError: One is missing. Nothing was deleted.
            IsADirectoryError: One needs `recursive`. Nothing was deleted.

        Example:
            ```python
            fs.rm("bucket/run/", recursive=True)
            ```
        """
        self._refuse(kwargs)
        found = self._sources(path, generation)
        self._delete(found if isinstance(found, list) else [found], recursive, maxdepth)

    def _delete(self, doomed: list[Operand], recursive: bool, maxdepth: int | None) -> None:
        delete.delete_matches(self._storage, doomed, recursive=recursive, maxdepth=maxdepth)

    def restore(
        self, path: PathArgument, generation: Generation = None, *, overwrite: bool = False
    ) -> Info:
        """Bring back a soft-deleted object. For a noncurrent version, use `cp_file`.

        Args:
            path: The object.
            generation: Which, of those in `ls(path, soft_deleted=True)`. By default the last.
            overwrite: Replace a live object of that name.

        Returns:
            What `info` says of the restored object, which has a new generation.

        Raises:
            FileNotFoundError: The bucket holds no such soft-deleted object.
            FileExistsError: A live object is in the way.

        Example:
            ```python
            fs.rm("bucket/key")
            fs.restore("bucket/key")
            ```
        """
        url, _, version = self._file(path, generation)
        return self._describe(self._backend(url).restore(url, version, overwrite=overwrite))

    def sign(self, path: PathArgument, expiration: float = 100, **kwargs: Any) -> str:
        """Make a V4 signed URL, with which anyone can read an object for a time.

        Args:
            path: The object.
            expiration: Seconds for which the URL is good.
            **kwargs: Those of google-cloud-storage's `generate_signed_url`, such as `method`.

        Returns:
            The URL.

        Raises:
            FailedPreconditionError: The credentials are not a service account's.

        Example:
            ```python
            link = fs.sign("bucket/report.html", expiration=3600)
            ```
        """
        url, _, version = self._file(path, kwargs.pop("generation", None))
        if version is not None:
            kwargs["generation"] = version
        return self._backend(url).sign(url, expiration, **kwargs)

    def url(self, path: PathArgument, generation: Generation = None) -> str:
        """Give an object's download URL, for a client that has credentials of its own.

        Args:
            path: The object, which is not looked up.
            generation: Name this generation.

        Returns:
            The URL.

        Raises:
            UnimplementedError: The path is local.

        Example:
            ```python
            link = fs.url("bucket/public.csv")
            ```
        """
        url, _, version = self._file(path, generation)
        return self._backend(url).download_url(url, version)

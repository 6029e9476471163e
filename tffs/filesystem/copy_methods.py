"""The filesystem's methods that copy and move."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import IO, Any

from fsspec.callbacks import DEFAULT_CALLBACK, Callback
from fsspec.utils import isfilelike

from tffs.core import paths
from tffs.core.backend import ABSENT, WriteOptions
from tffs.core.paths import PathArgument
from tffs.core.stat import Stat
from tffs.errors import InvalidArgumentError, IsDirectoryError
from tffs.filesystem.base import ON_ERROR, Paths, check_choice, each_path, is_many
from tffs.filesystem.name_methods import Listing
from tffs.filesystem.spellings import FolderName, Generation
from tffs.operations import file_copy, patterns, search, tree_copy
from tffs.operations.copy_plans import Step, plan, plan_pairs
from tffs.operations.delete import NotAFileError
from tffs.operations.operands import Operand, passing_over_missing
from tffs.runtime.random_access import Progress

Operands = Operand | list[Operand]


class Copying(Listing):
    """Copying, moving and joining, within a backend or between two."""

    def _sources(self, given: Paths, generation: Generation = None, skip: bool = False) -> Operands:
        """With `skip`, a generation that is gone is left out."""
        if is_many(given) and generation is not None:
            raise InvalidArgumentError("generation", "it goes with one path, not a list")

        def parse(path: PathArgument) -> list[Operand]:
            with passing_over_missing(skip):
                return [self._operand(path, generation)]
            return []

        listed = each_path(given)
        parsed = self._for_each(parse, listed) if self.version_aware else map(parse, listed)
        found = [operand for operands in parsed for operand in operands]
        return found if is_many(given) or not found else found[0]

    def _destination(self, path: PathArgument) -> Operand:
        url, is_folder, _ = self._target(path)
        return Operand(url, is_folder, keeps_name=isinstance(path, FolderName))

    def _targets(self, given: Paths) -> Operands:
        found = [self._destination(path) for path in each_path(given)]
        return found if is_many(given) else found[0]

    def _plan(
        self,
        source: Operands,
        target: Operands,
        recursive: bool,
        maxdepth: int | None,
        *,
        skip_missing: bool = False,
        for_move: bool = False,
    ) -> list[Step]:
        if isinstance(target, Operand):
            if target.keeps_name and isinstance(source, Operand):
                # A stripped name takes a file in, but a folder may still be given that name.
                with passing_over_missing(True):
                    if search.stat_operand(self._storage, source).is_dir:
                        target = Operand(target.url)
            return plan(
                self._storage,
                source,
                target,
                recursive=recursive,
                maxdepth=maxdepth,
                skip_missing=skip_missing,
                for_move=for_move,
            )
        if isinstance(source, Operand):
            found, matched = patterns.match(self._storage, source, maxdepth)
            if recursive:
                found = patterns.with_contents(self._storage, found, maxdepth, matched=matched)
            source = [Operand(entry.url, known=entry) for entry in found]
        return plan_pairs(self._storage, source, target, skip_missing=skip_missing)

    def _tracker(self, callback: Callback | None, steps: Sequence[Step]) -> tree_copy.Tracker:
        """The callback counts files, and a branch of it for each file counts bytes."""
        parent, lock = callback or DEFAULT_CALLBACK, threading.RLock()
        parent.set_size(sum(not step.source.is_dir for step in steps))

        @contextmanager
        def track(step: Step) -> Iterator[Progress]:
            with lock:
                child = parent.branched(self._name(step.source.url), self._name(step.target))
            with child:
                child.set_size(step.source.size)
                yield child.relative_update
            with lock:
                parent.relative_update(1)

        return track

    def _run_copy(
        self, steps: list[Step], options: WriteOptions, track: tree_copy.Tracker, skip: bool = False
    ) -> None:
        tree_copy.copy(self._storage, steps, options, track, skip_vanished=skip)

    def _run_move(self, steps: list[Step], options: WriteOptions, track: tree_copy.Tracker) -> None:
        tree_copy.move(self._storage, steps, options, track)

    def copy(
        self,
        path1: Paths,
        path2: Paths,
        recursive: bool = False,
        maxdepth: int | None = None,
        on_error: str | None = None,
        callback: Callback | None = None,
        *,
        generation: Generation = None,
        **kwargs: Any,
    ) -> None:
        """Copy files, in parallel. Within GCS no byte leaves the server.

        Args:
            path1: Paths or patterns. `folder/` stands for the folder's contents.
            path2: The new name, a folder to copy into, or a list with a name for each source.
            recursive: Copy folders too.
            maxdepth: How many levels to go down.
            on_error: "ignore" passes over a source that is missing, and no other failure.
            callback: Counts files, and its branches count bytes.
            generation: Copy this generation of one object.
            **kwargs: As for `pipe_file`.

        Raises:
            FileNotFoundError: A source is missing. Nothing was copied.
            ValueError: Two sources would land on one name, or one on another.

        Example:
            ```python
            fs.copy("bucket/run", "bucket/backup", recursive=True)
            ```
        """
        check_choice("on_error", on_error, (None, *ON_ERROR))
        options, skip = self._write_options(kwargs), on_error not in (None, "raise")
        source, target = self._sources(path1, generation, skip), self._targets(path2)
        steps = self._plan(source, target, recursive, maxdepth, skip_missing=skip)
        self._run_copy(steps, options, self._tracker(callback, steps), skip)

    def get(
        self,
        rpath: Paths,
        lpath: Paths,
        recursive: bool = False,
        callback: Callback | None = None,
        maxdepth: int | None = None,
        *,
        generation: Generation = None,
        **kwargs: Any,
    ) -> None:
        """Download files, in parallel. Each appears whole, after its checksum matched.

        Args:
            rpath: Paths or patterns. `folder/` stands for the folder's contents.
            lpath: As `copy`'s target, on the local disk. It may be relative.
            recursive: Download folders too.
            callback: Counts files, and its branches count bytes.
            maxdepth: How many levels to go down.
            generation: Download this generation of one object.
            **kwargs: `mode="create"` replaces no file.

        Raises:
            FileNotFoundError: A source is missing.
            ValueError: An object's name would lead out of the target.

        Example:
            ```python
            fs.get("bucket/run/", "~/run", recursive=True)
            ```
        """
        options = self._write_options(kwargs)
        steps = self._plan(self._sources(rpath, generation), _local(lpath), recursive, maxdepth)
        self._run_copy(steps, options, self._tracker(callback, steps))

    def put(
        self,
        lpath: Paths,
        rpath: Paths,
        recursive: bool = False,
        callback: Callback | None = None,
        maxdepth: int | None = None,
        **kwargs: Any,
    ) -> None:
        """Upload files, in parallel. Each appears whole or not at all.

        Args:
            lpath: Local paths or patterns, which may be relative.
            rpath: As `copy`'s target.
            recursive: Upload folders too.
            callback: Counts files, and its branches count bytes.
            maxdepth: How many levels to go down.
            **kwargs: As for `pipe_file`.

        Raises:
            FileNotFoundError: A source is missing.
            AbortedError: A file was cut short or rewritten while it was read.

        Example:
            ```python
            fs.put("results/", "bucket/results", recursive=True)
            ```
        """
        options = self._write_options(kwargs)
        steps = self._plan(_local(lpath), self._targets(rpath), recursive, maxdepth)
        self._run_copy(steps, options, self._tracker(callback, steps))

    def mv(
        self,
        path1: Paths,
        path2: Paths,
        recursive: bool = True,
        maxdepth: int | None = None,
        callback: Callback | None = None,
        **kwargs: Any,
    ) -> None:
        """Move files and folders. A source goes only once its target is whole.

        On a local disk and in a hierarchical bucket, a folder moves in one atomic rename.

        Args:
            path1: Paths or patterns. `folder/` stands for the folder's contents.
            path2: The new name, a folder to move into, or a list with a name for each source.
            recursive: With False, a pattern moves only files, and a folder is refused.
            maxdepth: How many levels to go down.
            callback: Counts files, and its branches count bytes.
            **kwargs: `mode="create"` replaces no file.

        Raises:
            FileNotFoundError: A source is missing. Nothing was moved.
            ValueError: A folder would move into itself, or needs `recursive`.

        Example:
            ```python
            fs.mv("bucket/run.tmp", "bucket/run")
            ```
        """
        options = self._move_options(kwargs)
        source, target = self._sources(path1), self._targets(path2)
        is_one = isinstance(source, Operand) and not source.known
        if is_one and isinstance(target, Operand) and source.url == target.url:  # type: ignore[union-attr]
            self._stat(path1)  # type: ignore[arg-type]
            return
        # A rename of a folder that was not listed would leave the callback nothing to count.
        steps = self._plan(source, target, recursive, maxdepth, for_move=callback is None)
        if not recursive:
            planned = {step.source.url for step in steps}
            for path in each_path(path1):
                if (url := self._url(path)) not in planned and self.isdir(path):
                    self._pass_over_folder(url)
        self._run_move(steps, options, self._tracker(callback, steps))

    def _pass_over_folder(self, url: str) -> None:
        raise NotAFileError(url, "it is a folder; move it with recursive=True")

    def _is_object(self, entry: Stat) -> bool:
        return not entry.is_dir

    def _move_options(self, arguments: dict[str, Any]) -> WriteOptions:
        given = sorted(arguments.keys() - {"mode", *self._ignored_arguments})
        options = self._write_options(arguments)
        if options not in (WriteOptions(), WriteOptions(ABSENT)):
            raise InvalidArgumentError(", ".join(given), "a move takes only mode='create'")
        return options

    def mv_file(self, path1: PathArgument, path2: PathArgument, **kwargs: Any) -> None:
        """Move one file to exactly this name. Neither is taken for a pattern or a folder.

        Args:
            path1: The file.
            path2: Its new name.
            **kwargs: `mode="create"` replaces no file.

        Raises:
            FileNotFoundError: The source is missing.
            IsADirectoryError: It is a folder.

        Example:
            ```python
            fs.mv_file("bucket/a[1].tmp", "bucket/a[1]")
            ```
        """
        options = self._move_options(kwargs)
        steps = plan_pairs(self._storage, [self._operand(path1)], [self._destination(path2)])
        if not self._is_object(steps[0].source):
            raise IsDirectoryError(steps[0].source.url)
        self._run_move(steps, options, tree_copy.untracked)

    def _copy_file(
        self, source: Stat, target: Operand, callback: Callback | None, options: WriteOptions
    ) -> None:
        if target.has_slash and not source.is_dir:
            raise IsDirectoryError(target.url, "a name that ends in a slash is a folder")
        counter = callback or DEFAULT_CALLBACK
        counter.set_size(source.size)

        @contextmanager
        def track(step: Step) -> Iterator[Progress]:
            yield counter.relative_update

        self._run_copy([Step(replace(source, is_link=False), target.url)], options, track)

    def cp_file(
        self,
        path1: PathArgument,
        path2: PathArgument,
        callback: Callback | None = None,
        *,
        generation: Generation = None,
        **kwargs: Any,
    ) -> None:
        """Copy one file to exactly this name. For a folder, make an empty one.

        Args:
            path1: The file, never taken for a pattern.
            path2: The copy's name.
            callback: Counts bytes.
            generation: Copy this generation. Onto the object's own name, that brings it back.
            **kwargs: As for `pipe_file`.

        Raises:
            FileNotFoundError: The source is missing.

        Example:
            ```python
            fs.cp_file("bucket/key", "bucket/key", generation=earlier)
            ```
        """
        options, target = self._write_options(kwargs), self._destination(path2)
        self._copy_file(self._stat(path1, generation), target, callback, options)

    def put_file(
        self,
        lpath: PathArgument,
        rpath: PathArgument,
        callback: Callback | None = None,
        **kwargs: Any,
    ) -> None:
        """Upload one file to exactly this name.

        Args:
            lpath: The local file, never taken for a pattern.
            rpath: The object's name.
            callback: Counts bytes.
            **kwargs: As for `pipe_file`.

        Raises:
            FileNotFoundError: The source or the bucket is missing.

        Example:
            ```python
            fs.put_file("report.html", "bucket/report.html", content_type="text/html")
            ```
        """
        options, target = self._write_options(kwargs), self._destination(rpath)
        source = _local_path(lpath)
        backend = self._backend(source.url)
        stat = (backend.stat_folder if source.has_slash else backend.stat)(source.url)
        self._copy_file(stat, target, callback, options)

    def get_file(
        self,
        rpath: PathArgument,
        lpath: PathArgument | IO[bytes] | None = None,
        callback: Callback | None = None,
        outfile: IO[bytes] | None = None,
        *,
        generation: Generation = None,
        **kwargs: Any,
    ) -> None:
        """Download one file to exactly this name, or into an open file.

        Args:
            rpath: The object, never taken for a pattern.
            lpath: A local path, or a binary file.
            callback: Counts bytes.
            outfile: A binary file, in place of `lpath`.
            generation: Download this generation.
            **kwargs: `mode="create"` replaces no file.

        Raises:
            FileNotFoundError: The source is missing.
            DataLossError: The checksum did not match. A local path is left as it was.

        Example:
            ```python
            fs.get_file("bucket/key", "key.bin")
            ```
        """
        sink: Any = lpath if outfile is None else outfile
        if outfile is None and not isfilelike(lpath):
            options, target = self._write_options(kwargs), _local_path(sink)
            self._copy_file(self._stat(rpath, generation), target, callback, options)
            return
        self._refuse(kwargs)
        stat, callback = self._stat(rpath, generation), callback or DEFAULT_CALLBACK
        if stat.is_dir:
            raise IsDirectoryError(stat.url)
        callback.set_size(stat.size)
        for piece in self._pieces(stat):
            sink.write(bytes(piece))
            callback.relative_update(len(piece))

    def _pieces(self, source: Stat) -> Iterator[bytes | memoryview]:
        return file_copy.pieces(self._storage, source)

    def merge(self, path: PathArgument, paths: Sequence[PathArgument], **kwargs: Any) -> None:
        """Join any number of files into one. Within a bucket no byte leaves the server.

        Args:
            path: The result, which may be one of the sources.
            paths: The sources, in order. They stay.
            **kwargs: As for `pipe_file`.

        Raises:
            FileNotFoundError: A source is missing.

        Example:
            ```python
            fs.merge("bucket/all.jsonl", fs.glob("bucket/part-*.jsonl"))
            ```
        """
        target, options = self._target_file(path), self._write_options(kwargs)
        if isinstance(paths, str | bytes | os.PathLike):
            raise InvalidArgumentError(target, "the sources must be a list of paths")
        file_copy.merge(self._storage, [self._operand(it) for it in paths], target, options)


def _local_path(path: PathArgument) -> Operand:
    is_stripped = isinstance(path, FolderName)
    is_folder = is_stripped or paths.names_folder(path)
    return Operand(paths.resolve_own(path), is_folder, keeps_name=is_stripped)


def _local(given: Paths) -> Operands:
    found = [_local_path(path) for path in each_path(given)]
    return found if is_many(given) else found[0]

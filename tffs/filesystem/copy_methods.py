"""The filesystem's methods that copy and move."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from fsspec.callbacks import DEFAULT_CALLBACK, Callback
from fsspec.utils import isfilelike

from tffs.core import paths
from tffs.core.backend import ABSENT, WriteOptions
from tffs.core.paths import PathArgument
from tffs.errors import InvalidArgumentError, IsDirectoryError
from tffs.filesystem.name_methods import Listing
from tffs.operations import file_copy, tree_copy
from tffs.operations.copy_plans import Operand, Step, plan, plan_pairs
from tffs.runtime.random_access import Progress

Paths = PathArgument | Sequence[PathArgument]
_Parse = Callable[[PathArgument], Operand]


class Copying(Listing):
    def _plan(
        self,
        sources: tuple[Paths, _Parse],
        targets: tuple[Paths, _Parse],
        recursive: bool,
        maxdepth: int | None,
    ) -> list[Step]:
        source, target = _parsed(*sources), _parsed(*targets)
        if isinstance(target, Operand):
            return plan(self._storage, source, target, recursive=recursive, maxdepth=maxdepth)
        if isinstance(source, Operand):
            urls = [self._url(it) for it in self.expand_path(source.url, recursive, maxdepth)]
        else:
            urls = [operand.url for operand in source]
        return plan_pairs(self._storage, urls, [operand.url for operand in target])

    def _copy_options(self, arguments: dict[str, Any]) -> WriteOptions:
        mode = arguments.pop("mode", "overwrite")
        if mode not in ("overwrite", "create"):
            raise InvalidArgumentError("mode", f"must be 'overwrite' or 'create', not {mode!r}")
        options = self._write_options(arguments)
        return replace(options, if_version=ABSENT) if mode == "create" else options

    def _tracker(self, callback: Callback | None, steps: Sequence[Step]) -> tree_copy.Tracker:
        """The callback counts files, and a branch of it for each file counts bytes."""
        parent, lock = callback or DEFAULT_CALLBACK, threading.Lock()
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

    def copy(
        self,
        path1: Paths,
        path2: Paths,
        recursive: bool = False,
        maxdepth: int | None = None,
        on_error: str | None = None,
        callback: Callback | None = None,
        **kwargs: Any,
    ) -> None:
        """With `on_error="ignore"`, a source that vanishes during the copy is passed over."""
        options = self._copy_options(kwargs)
        steps = self._plan((path1, self._operand), (path2, self._operand), recursive, maxdepth)
        track = self._tracker(callback, steps)
        tree_copy.copy(self._storage, steps, options, track, skip_vanished=on_error == "ignore")

    def get(
        self,
        rpath: Paths,
        lpath: Paths,
        recursive: bool = False,
        callback: Callback | None = None,
        maxdepth: int | None = None,
        **kwargs: Any,
    ) -> None:
        options = self._copy_options(kwargs)
        steps = self._plan((rpath, self._operand), (lpath, _local), recursive, maxdepth)
        tree_copy.copy(self._storage, steps, options, self._tracker(callback, steps))

    def put(
        self,
        lpath: Paths,
        rpath: Paths,
        recursive: bool = False,
        callback: Callback | None = None,
        maxdepth: int | None = None,
        **kwargs: Any,
    ) -> None:
        options = self._copy_options(kwargs)
        steps = self._plan((lpath, _local), (rpath, self._operand), recursive, maxdepth)
        tree_copy.copy(self._storage, steps, options, self._tracker(callback, steps))

    def mv(
        self,
        path1: Paths,
        path2: Paths,
        recursive: bool = True,
        maxdepth: int | None = None,
        callback: Callback | None = None,
        **kwargs: Any,
    ) -> None:
        """A folder moves with all that is in it, whatever `recursive` says."""
        options = self._copy_options(kwargs)
        if replace(options, if_version=None) != WriteOptions() or options.if_version not in (
            None,
            ABSENT,
        ):
            raise InvalidArgumentError("mv", "a move takes no write option but mode='create'")
        source, target = _parsed(path1, self._operand), _parsed(path2, self._operand)
        if isinstance(source, Operand) and isinstance(target, Operand) and source.url == target.url:
            self._stat(source.url)
            return
        steps = self._plan((path1, self._operand), (path2, self._operand), True, maxdepth)
        tree_copy.move(self._storage, steps, options, self._tracker(callback, steps))

    def _copy_file(
        self, source: str, target: str, callback: Callback | None, arguments: dict[str, Any]
    ) -> None:
        options, backend = self._copy_options(arguments), self._storage.backend(target)
        stat = self._storage.backend(source).stat(source)
        if stat.is_dir:
            backend.create_dirs(target)
            return
        callback = callback or DEFAULT_CALLBACK
        callback.set_size(stat.size)
        backend.ensure_parent(target)
        file_copy.copy_file(self._storage, stat, target, options, callback.relative_update)

    def cp_file(
        self,
        path1: PathArgument,
        path2: PathArgument,
        callback: Callback | None = None,
        **kwargs: Any,
    ) -> None:
        self._copy_file(self._url(path1), self._url(path2), callback, kwargs)

    def put_file(
        self,
        lpath: PathArgument,
        rpath: PathArgument,
        callback: Callback | None = None,
        **kwargs: Any,
    ) -> None:
        self._copy_file(_local(lpath).url, self._url(rpath), callback, kwargs)

    def get_file(
        self,
        rpath: PathArgument,
        lpath: Any = None,
        callback: Callback | None = None,
        outfile: Any = None,
        **kwargs: Any,
    ) -> None:
        if outfile is None and not isfilelike(lpath):
            self._copy_file(self._url(rpath), _local(lpath).url, callback, kwargs)
            return
        self._refuse(kwargs)
        stat, callback = self._stat(rpath), callback or DEFAULT_CALLBACK
        if stat.is_dir:
            raise IsDirectoryError(stat.url)
        callback.set_size(stat.size)
        for piece in file_copy.pieces(self._storage, stat):
            (lpath if outfile is None else outfile).write(bytes(piece))
            callback.relative_update(len(piece))

    def merge(self, path: PathArgument, paths: Sequence[PathArgument], **kwargs: Any) -> None:
        """Join any number of files into `path`. The sources stay."""
        if isinstance(paths, str | bytes):
            raise InvalidArgumentError(self._url(path), "the sources must be a list of paths")
        sources = [self._url(source) for source in paths]
        file_copy.merge(self._storage, sources, self._url(path), self._write_options(kwargs))


def _local(path: PathArgument) -> Operand:
    text = paths.text_of(path)
    return Operand(paths.resolve_own(os.path.expanduser(text)), text.endswith("/"))


def _parsed(given: Paths, parse: _Parse) -> Operand | list[Operand]:
    if isinstance(given, list | tuple):
        return [parse(path) for path in given]
    return parse(given)  # type: ignore[arg-type]

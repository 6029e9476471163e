"""Numbered training checkpoints in one folder."""

import operator
import os
import re
import threading
import warnings
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import cache, partial
from typing import Any, Self

import numpy as np

from tffs import errors
from tffs.checkpoints.arrays.frameworks import get_framework
from tffs.checkpoints.arrays.supply import InMemory, backend_for, framework_of
from tffs.checkpoints.checkpoint import Checkpoint
from tffs.checkpoints.formats import manifest
from tffs.checkpoints.formats.detection import parse_json
from tffs.checkpoints.formats.index import Index, blame, read_index_file
from tffs.checkpoints.formats.safetensors.header import PRIVATE_PREFIX
from tffs.checkpoints.formats.safetensors.writer import require_writable, write_file
from tffs.checkpoints.load import again_if_replaced, open_checkpoint
from tffs.checkpoints.read.jobs import Job
from tffs.checkpoints.training import state_tree
from tffs.core import paths
from tffs.core.backend import ABSENT, Backend, WriteOptions
from tffs.core.stat import Stat
from tffs.storage import get_storage

_STATE_KEY = PRIVATE_PREFIX + "state"
_DATA_FILE = "state.safetensors"
_ATTEMPT = re.compile(r"step-([0-9]{9,19})-[0-9a-f]{16}")


class CheckpointManager:
    """Keeps the newest `keep` steps, or all if it is None. One process saves to a folder at a time.

    Each attempt writes a folder of its own, and the step exists once its manifest does.
    """

    def __init__(
        self,
        url: paths.PathArgument,
        keep: int | None = 3,
        *,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.url, self.keep = paths.resolve(url), keep
        if keep is not None and (type(keep) is not int or keep < 1):
            raise errors.InvalidArgumentError(
                self.url, f"keep must be None or from 1, not {keep!r}"
            )
        self._storage_options = storage_options
        self._pending: tuple[int, Future[None]] | None = None

    @property
    def _backend(self) -> Backend:
        return get_storage(self._storage_options, self.url).backend(self.url)

    def steps(self) -> list[int]:
        """The complete steps, oldest first."""
        return manifest.steps_among(self._list())

    def latest(self) -> int | None:
        return max(self.steps(), default=None)

    def save(self, step: int, state: Any, wait: bool = True, *, overwrite: bool = False) -> None:
        """Save a tree of dicts and lists whose leaves are tensors and plain values.

        With `wait=False` the tensors are copied and this returns; the next `save`, `load`, `open`
        or `wait` raises any failure. A step that is not above the latest needs `overwrite`.
        """
        self.wait()
        step = self._checked(step)
        tree, tensors = state_tree.flatten(self.url, state)
        supply = InMemory(self.url, tensors)
        require_writable(self.url, supply.tensors)
        replaced = self._admit(step, overwrite)
        if wait:
            self._write(step, tree, supply, replaced, overwrite)
            return
        supply = InMemory(self.url, {name: _snapshot(value) for name, value in tensors.items()})
        outcome: Future[None] = Future()

        def run() -> None:
            try:
                self._write(step, tree, supply, replaced, overwrite)
            except BaseException as error:
                outcome.set_exception(error)
                # The script may end without another call, and must not lose a step in silence.
                warnings.warn(f"step {step} was not saved: {error}", RuntimeWarning, stacklevel=1)
            else:
                outcome.set_result(None)

        # Not a daemon, so that the interpreter finishes the upload before it exits.
        threading.Thread(target=run, name=f"tffs-save-{step}", daemon=False).start()
        self._pending = os.getpid(), outcome

    def wait(self) -> None:
        """Wait for a save in the background, and raise its failure if it had one."""
        if self._pending:
            pid, outcome = self._pending
            failure = outcome.exception() if pid == os.getpid() else None
            self._pending = None
            if failure:
                raise failure

    def open(
        self, step: int | None = None, framework: str = "numpy", *, device: Any = None
    ) -> Checkpoint:
        """A step's tensors by dotted name; the latest step's by default."""
        self.wait()
        while True:
            chosen = self.latest() if step is None else self._checked(step)
            if chosen is None:
                raise errors.NotFoundError(self.url, "no step has been saved here")
            url = self._manifest_url(chosen)
            try:
                return open_checkpoint(
                    url, framework, device=device, storage_options=self._storage_options
                )
            except errors.NotFoundError:
                steps = self.steps()
                if chosen in steps:
                    raise
                if step is not None:  # Otherwise it was pruned just now, so a newer one exists.
                    cause = f"there is no step {step}; the newest are {steps[-10:]}"
                    raise errors.NotFoundError(self.url, cause) from None

    def load(self, step: int | None = None, framework: str | None = None) -> Any:
        """The state as it was saved. Tensors come back in their own framework, on the CPU."""

        def read() -> tuple[Index, dict[str, Any]]:
            with self.open(step) as opened:
                jobs = [Job(record) for record in opened._index.records.values()]
                return opened._index, opened._collect(jobs, False)

        self.wait()  # Outside the retries, which must not swallow a failed save.
        index, arrays = again_if_replaced(read)
        frameworks = cache(partial(get_framework, index.url))

        def tensor(saved_as: str, name: str) -> Any:
            if saved_as == "scalar":
                return arrays[name][()]
            chosen = frameworks(framework or saved_as)
            chosen.admit(index.records[name])
            return chosen.convert(index.records[name], arrays[name])

        with blame(index.url):
            return state_tree.rebuild(index.private.get(_STATE_KEY, ""), tensor)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.wait()

    def _checked(self, step: Any) -> int:
        with suppress(TypeError):
            if not isinstance(step, bool) and 0 <= (number := operator.index(step)) < 1 << 63:
                return number
        raise errors.InvalidArgumentError(
            self.url, f"a step is a whole number from 0, not {step!r}"
        )

    def _manifest_url(self, step: int) -> str:
        return paths.join(self.url, manifest.file_name(step))

    def _list(self) -> dict[str, Stat]:
        try:
            found = self._backend.list(self.url, prefix="step-")
            return {paths.basename(stat.url): stat for stat in found}
        except errors.NotFoundError:
            return {}

    def _admit(self, step: int, overwrite: bool) -> str:
        """The version of the manifest that this save may replace."""
        listing = self._list()
        latest = max(manifest.steps_among(listing), default=-1)
        existing = listing.get(manifest.file_name(step))
        if existing and not overwrite:
            raise errors.AlreadyExistsError(
                self.url, f"step {step} exists; pass overwrite=True to replace it"
            )
        if step < latest and not overwrite:
            raise errors.FailedPreconditionError(
                self.url,
                f"step {step} is below the latest, {latest}; pass overwrite=True to add it",
            )
        return existing.version if existing else ABSENT

    def _write(
        self, step: int, tree: str, supply: InMemory, replaced: str, overwrite: bool
    ) -> None:
        attempt = f"step-{step:09}-{os.urandom(8).hex()}"
        name = f"{attempt}/{_DATA_FILE}"
        backend = backend_for(self.url, supply, self._storage_options)
        url = paths.join(self.url, name)
        backend.ensure_parent(url)
        header, size = write_file(backend, url, supply, supply.tensors, {_STATE_KEY: tree})
        # A rival that has finished meanwhile will have swept this attempt away.
        self._admit(step, overwrite)
        backend.stat(url)
        options = WriteOptions(if_version=replaced, content_type="application/json")
        with backend.open_writable(self._manifest_url(step), options) as writer:
            writer.write(manifest.build(step, name, size, header))
        try:
            self._prune(step)
        except errors.StatusError as error:
            message = f"step {step} is saved, but older ones could not be pruned: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=3)

    def _prune(self, saved: int) -> None:
        listing = self._list()
        steps = manifest.steps_among(listing)
        for step in steps[: -self.keep] if self.keep else ():
            stat = listing[manifest.file_name(step)]
            if step != saved and self._attempt_of(step):
                with suppress(errors.NotFoundError):
                    self._backend.delete_file(stat.url, stat)
                steps.remove(step)
        attempts: dict[int, list[Stat]] = {}
        for name, stat in listing.items():
            if stat.is_dir and (found := _ATTEMPT.fullmatch(name)) and int(found[1]) <= saved:
                attempts.setdefault(int(found[1]), []).append(stat)
        for step, folders in attempts.items():
            if step in steps and (len(folders) == 1 or not (live := self._attempt_of(step))):
                continue
            for folder in folders:
                if step not in steps or paths.basename(folder.url) != live:
                    self._sweep(folder)

    def _attempt_of(self, step: int) -> str | None:
        """The folder that a step's manifest names, unless this version did not write it."""
        url = self._manifest_url(step)
        try:
            with self._backend.open_random_access(url, head=4096) as file, blame(url):
                name, _, _ = manifest.described_file(url, parse_json(read_index_file(file)))
        except (errors.NotFoundError, errors.UnimplementedError, errors.DataLossError):
            return None
        return name.partition("/")[0]

    def _sweep(self, folder: Stat) -> None:
        """Delete what an attempt wrote, and nothing that anyone else has put beside it."""
        backend = self._backend
        with suppress(errors.NotFoundError):
            for stat in list(backend.list(folder.url, temporaries=True)):
                if paths.basename(stat.url) == _DATA_FILE or paths.is_temporary(stat.url):
                    backend.delete_file(stat.url, stat)
            backend.delete_dir(folder.url, folder)


def _snapshot(value: Any) -> Any:
    if framework_of(value) == "torch":
        return value.detach().to("cpu", copy=True)
    return np.array(value, order="C")  # JAX arrays too: a training step may donate their memory.

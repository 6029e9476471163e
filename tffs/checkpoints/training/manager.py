"""Numbered training checkpoints in one folder."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, Self, TypeVar, overload

from tffs import errors
from tffs.checkpoints.arrays.destinations import is_dtensor
from tffs.checkpoints.arrays.frameworks import get_framework
from tffs.checkpoints.checkpoint import Checkpoint
from tffs.checkpoints.formats import rank_files
from tffs.checkpoints.formats.manifest import ATTEMPT_KEY, StepFile
from tffs.checkpoints.formats.safetensors.writer import write_file
from tffs.checkpoints.load import again_if_replaced, open_checkpoint
from tffs.checkpoints.names import quoted
from tffs.checkpoints.ranks import Ranks
from tffs.checkpoints.training.restore import NO_TEMPLATE, restore
from tffs.checkpoints.training.retention import Metrics, Retention, plain_metrics
from tffs.checkpoints.training.run_folder import Attempt, RunFolder, data_file
from tffs.checkpoints.training.shares import Share
from tffs.checkpoints.training.state_tree import FlatState
from tffs.checkpoints.training.team import Alone, Team, on_first, publish, side_channel
from tffs.checkpoints.training.turns import Turns
from tffs.core import paths
from tffs.core.checksums import crc32c
from tffs.options import StorageOptions
from tffs.runtime.fork import ForkAware
from tffs.runtime.workers import Batch

_State = TypeVar("_State")
_Result = TypeVar("_Result")
_SETTINGS = ("keep", "keep_every", "keep_best", "best_by", "best_mode")


class CheckpointManager(ForkAware):
    """Saves a training run's state as numbered steps, each whole or not at all, and prunes them.

    A step stays if any of the `keep` rules wants it. Threads may share a manager, and a signal
    handler may call it. One job saves to a folder at a time; any number may read it.

    Args:
        url: The run's folder, on GCS or the local disk.
        keep: How many of the newest steps to keep. None keeps every step.
        keep_every: Also keep each step that is a multiple of this.
        keep_best: Also keep this many of the best steps.
        best_by: The metric that says which step is best.
        best_mode: Whether the lowest or the highest is the best.
        group: A `torch.distributed` process group whose ranks save and load together. Every rank
            then calls `save`, `load`, `delete` and `rollback`, in the same order.
        storage_options: A dict of options, or a `tffs.Options`.

    Raises:
        InvalidArgumentError: An argument is wrong.

    Example:
        ```python
        state = {"weights": np.zeros(4), "epoch": 0}
        with tffs.CheckpointManager("gs://bucket/run", keep=3, keep_best=1) as manager:
            if manager.latest() is not None:
                state = manager.load(like=state)
            manager.save(100, state, metrics={"loss": 0.31})
        ```
    """

    def __init__(
        self,
        url: paths.PathArgument,
        keep: int | None = 3,
        keep_every: int | None = None,
        keep_best: int = 0,
        best_by: str = "loss",
        best_mode: Literal["min", "max"] = "min",
        group: Any = None,
        *,
        storage_options: StorageOptions = None,
    ) -> None:
        super().__init__()
        self.url = paths.resolve(url)
        self.keep, self.keep_every, self.keep_best = keep, keep_every, keep_best
        self.best_by, self.best_mode = best_by, best_mode
        self._retention()
        self._folder, self._turns = RunFolder(self.url, storage_options), Turns()
        self._ranks = None if group is None else Ranks(self.url, group)
        self._channel: Team = Alone()
        """How the ranks talk while they write. A group's first save opens it."""
        self._is_forked = False
        self._known_latest: int | None = None
        """The latest step when this manager last looked or saved, or -1 if there was none."""

    def steps(self) -> list[int]:
        """The complete steps, oldest first. A save in the background is not yet among them.

        Example:
            ```python
            assert tffs.CheckpointManager("gs://bucket/new-run").steps() == []
            ```
        """
        steps = list(self._folder.list().manifests)
        self._known_latest = max(steps, default=-1)
        return steps

    def latest(self) -> int | None:
        """The highest complete step, or None if there is none.

        Example:
            ```python
            first = (tffs.CheckpointManager("gs://bucket/run").latest() or 0) + 1
            ```
        """
        return max(self.steps(), default=None)

    def metrics(self, step: int | None = None) -> dict[str, float]:
        """The metrics that a step was saved with. No weights are read.

        Args:
            step: The latest by default.

        Raises:
            NotFoundError: There is no such step.

        Example:
            ```python
            manager = tffs.CheckpointManager("gs://bucket/scored")
            manager.save(1, {}, metrics={"loss": 0.31})
            assert manager.metrics(1) == {"loss": 0.31}
            ```
        """
        self._turns.settle()
        while not (found := self._folder.read(self._choose(step))):
            if step is not None:  # Otherwise it was pruned just now, so a newer one exists.
                raise self._folder.no_step(step, self.steps())
        return dict(found.metrics)

    def best(self) -> int | None:
        """The step with the best `best_by` metric, or None if no step has it. No weights are read.

        NaN is never the best, and of equals the earliest is.

        Example:
            ```python
            manager = tffs.CheckpointManager("gs://bucket/ranked", best_by="f1", best_mode="max")
            manager.save(1, {}, metrics={"f1": 0.8})
            manager.save(2, {}, metrics={"f1": 0.7})
            assert manager.best() == 1
            ```
        """
        self._turns.settle()
        found = self._folder.read_all(self._folder.list())
        ranking = self._retention().ranking({step: it.metrics for step, it in found.items()})
        return ranking[0] if ranking else None

    def save(
        self,
        step: int,
        state: Any,
        wait: bool = True,
        *,
        metrics: Mapping[str, Any] | None = None,
        overwrite: bool = False,
    ) -> None:
        """Save a step, and then prune. It begins when any save in the background has ended.

        Args:
            step: A whole number above the latest step. To go back, call `rollback` first.
            state: Tensors and plain values in dicts, lists, tuples, sets, dataclasses, namespaces
                and JAX's pytrees. A tensor that has several names is stored once.
            wait: If False, copy the tensors and upload them in the background. The next `save`,
                `load`, `open`, `delete`, `rollback` or `wait` raises the failure, if it fails.
            metrics: Names, and numbers or tensors of one element.
            overwrite: Replace the step if it exists.

        Raises:
            InvalidArgumentError: An argument is wrong, or part of the state cannot be saved.
            AlreadyExistsError: The step exists.
            FailedPreconditionError: The step is below the latest.
            AbortedError: Another job saved a later step meanwhile.
            StatusError: The storage failed. The earlier steps remain.

        Example:
            ```python
            with tffs.CheckpointManager("gs://bucket/quick") as manager:
                manager.save(1, {"weights": np.ones(3)}, wait=False, metrics={"loss": 0.5})
            ```
        """
        team = self._team()
        prepared: list[tuple[Share, Metrics, Attempt | None]] = []

        def prepare() -> tuple[int, bool]:
            self.wait()
            if wait not in (False, True):
                raise errors.InvalidArgumentError(
                    self.url, f"wait is True or False, not {quoted(wait)}; is it metrics=?"
                )
            if overwrite not in (False, True):
                raise errors.InvalidArgumentError(
                    self.url, f"overwrite is True or False, not {quoted(overwrite)}"
                )
            prepared.append(
                self._prepare(self._folder.checked(step), state, wait, metrics, overwrite)
            )
            return self._folder.checked(step), bool(overwrite)

        number, _ = self._agreed(team, "step and overwrite", prepare)
        if self._ranks and isinstance(self._channel, Alone):
            self._channel = side_channel(self._ranks)

        def write() -> None:
            self._write(self._channel, number, overwrite, *prepared.pop())

        if wait:
            self._turns.run(write)
        else:
            self._turns.start(write, f"step {step}")

    def wait(self) -> None:
        """Wait for a save in the background. The end of a `with` block does the same.

        Raises:
            StatusError: That save failed.

        Example:
            ```python
            manager = tffs.CheckpointManager("gs://bucket/waited")
            manager.save(1, {"weights": np.ones(3)}, wait=False)
            manager.wait()
            ```
        """
        self._turns.wait()

    @overload
    def load(self, step: int | None = None, *, like: _State) -> _State: ...

    @overload
    def load(self, step: int | None = None, framework: str | None = None) -> Any: ...

    def load(
        self, step: int | None = None, framework: str | None = None, *, like: Any = None
    ) -> Any:
        """A step's state. No pickle is run.

        Without `like`, tensors come whole, on the CPU, in the framework that saved them.
        Dataclasses, named tuples and JAX's pytrees come as dicts, and enums as their values.

        Args:
            step: The latest by default.
            framework: Give every tensor as `"numpy"`, `"torch"` or `"jax"`.
            like: A state of the same structure, which is left unchanged. The result has its
                classes, frameworks, devices and shardings, and only this rank's slices are read.

        Raises:
            NotFoundError: There is no such step.
            InvalidArgumentError: `like` differs from the step in a key, shape or dtype.
            DataLossError: The step is damaged.

        Example:
            ```python
            manager = tffs.CheckpointManager("gs://bucket/typed")
            manager.save(1, argparse.Namespace(weights=np.ones(3)))
            state = manager.load(like=argparse.Namespace(weights=np.zeros(3)))
            ```
        """
        team = self._team()
        states = []

        def check() -> int | None:
            self.wait()
            if framework is not None and like is not None:
                raise errors.InvalidArgumentError(self.url, "give framework= or like=, not both")
            get_framework(self.url, "numpy" if framework is None else framework)
            return None if step is None else self._folder.checked(step)

        def read(chosen: int) -> str | None:
            """The attempt that was read, or None if it went away."""
            try:
                with self._open(chosen, "numpy", None) as opened:
                    index, template = opened._index, NO_TEMPLATE if like is None else like
                    self._require_state(chosen, opened)
                    states.append(restore(index, template, framework, team.rank, team.size))
            except errors.AbortedError:
                return None
            except errors.NotFoundError:
                if step is None and chosen not in self.steps():
                    return None
                raise
            return index.private[ATTEMPT_KEY]

        def read_together() -> Any:
            states.clear()
            chosen = on_first(team, lambda: self._choose(step))
            # Every rank must come to the same verdict, or some would try again alone.
            attempts = set(team.gather(lambda: read(chosen)))
            if None in attempts or len(attempts) > 1:
                cause = f"step {chosen} was pruned or replaced while it was being loaded"
                raise errors.AbortedError(self.url, cause)
            return states.pop()

        self._agreed(team, "step", check)
        return again_if_replaced(read_together)

    def open(
        self, step: int | None = None, framework: str = "numpy", *, device: Any = None
    ) -> Checkpoint:
        """A step's tensors by dotted name, to read one by one or in slices.

        Args:
            step: The latest by default.
            framework: `"numpy"`, `"torch"` or `"jax"`.
            device: Where torch or JAX tensors go.

        Raises:
            NotFoundError: There is no such step.

        Example:
            ```python
            manager = tffs.CheckpointManager("gs://bucket/sliced")
            manager.save(1, {"model": {"embed": np.ones((100, 8))}})
            with manager.open() as checkpoint:
                rows = checkpoint["model.embed"][:10]
            ```
        """
        self.wait()
        while True:
            chosen = self._choose(step)
            try:
                return self._open(chosen, framework, device)
            except errors.NotFoundError:
                if step is not None or chosen in self.steps():
                    raise

    def delete(self, step: int) -> None:
        """Delete one step, even a damaged one.

        Args:
            step: The step to delete.

        Raises:
            NotFoundError: There is no such step.

        Example:
            ```python
            manager = tffs.CheckpointManager("gs://bucket/trimmed")
            manager.save(1, {})
            manager.delete(1)
            ```
        """

        def delete(chosen: int) -> None:
            listing = self._folder.list()
            if chosen not in listing.manifests:
                raise self._folder.no_step(chosen, listing.manifests)
            self._folder.delete(listing, [chosen])

        self._change(step, delete)

    def rollback(self, step: int) -> None:
        """Delete every later step, so that the run continues from this one.

        Without a group, the step is first read through and compared with its checksums.

        Args:
            step: The step that becomes the latest.

        Raises:
            NotFoundError: There is no such step. Nothing was deleted.
            DataLossError: That step's files are cut short or changed. Nothing was deleted.

        Example:
            ```python
            manager = tffs.CheckpointManager("gs://bucket/diverged")
            for step in (800, 900, 1000):
                manager.save(step, {"weights": np.ones(3)})
            manager.rollback(800)
            manager.save(810, manager.load())
            ```
        """

        def rollback(chosen: int) -> None:
            listing = self._folder.list()
            with self._open(chosen, "numpy", None) as opened:
                # Not with a group, whose other ranks could time out while one reads it all.
                if listing.latest != chosen and not self._ranks:
                    opened.verify()
            later = {it for it in (*listing.manifests, *listing.attempts) if it > chosen}
            self._folder.delete(listing, later)

        self._change(step, rollback)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.wait()

    def __repr__(self) -> str:
        return f"CheckpointManager({self.url!r}, keep={self.keep})"

    def __getstate__(self) -> dict[str, Any]:
        if self._ranks:
            raise TypeError("a CheckpointManager with a group cannot be pickled")
        settings = {name: getattr(self, name) for name in _SETTINGS}
        return {"url": self.url, "_storage_options": self._folder.storage_options, **settings}

    def __setstate__(self, state: dict[str, Any]) -> None:
        settings = {name: state[name] for name in _SETTINGS if name in state}
        options = state["_storage_options"]
        CheckpointManager.__init__(self, state["url"], **settings, storage_options=options)

    def _after_fork(self) -> None:
        self._is_forked = True

    def _team(self) -> Team:
        if self._ranks and self._is_forked:
            raise errors.FailedPreconditionError(
                self.url, "its group belongs to the parent process; make a manager without one"
            )
        return self._ranks or Alone()

    def _retention(self) -> Retention:
        retention = Retention(*(getattr(self, name) for name in _SETTINGS))
        retention.check(self.url)
        return retention

    def _choose(self, step: int | None) -> int:
        chosen = self.latest() if step is None else self._folder.checked(step)
        if chosen is None:
            raise self._folder.no_step(None, ())
        return chosen

    def _open(self, step: int, framework: Any, device: Any) -> Checkpoint:
        url, options = self._folder.manifest_url(step), self._folder.storage_options
        try:
            return open_checkpoint(url, framework, device=device, storage_options=options)
        except errors.NotFoundError:
            if step in (steps := self.steps()):
                raise
            raise self._folder.no_step(step, steps) from None

    def _require_state(self, step: int, opened: Checkpoint) -> None:
        if rank_files.trees_of(opened._index):
            return
        if (found := self._folder.read(step)) and found.is_copy:
            raise errors.FailedPreconditionError(
                self.url, f"a Trainer saved step {step}; resume with TffsCallback.download"
            )

    def _prepare(
        self, step: int, state: Any, wait: bool, metrics: Mapping[str, Any] | None, overwrite: bool
    ) -> tuple[Share, Metrics, Attempt | None]:
        """All of a save that must happen before it returns, but for the writing."""
        numbers, retention = plain_metrics(self.url, metrics), self._retention()
        flat = FlatState(self.url, state)
        for name, tensor in flat.tensors.items():
            if is_dtensor(tensor) and not self._ranks:
                cause = "it is a DTensor; give the manager a group=, and save on every rank"
                raise errors.InvalidArgumentError(self.url, f"cannot save {quoted(name)}: {cause}")
        share = Share(self.url, flat)
        if wait:
            return share, numbers, None
        attempts: list[Attempt] = []

        def admit() -> None:
            attempts.append(self._folder.admit(step, overwrite, numbers, retention))

        # A step that may be refused is refused now. One above the latest need not wait for that.
        is_next = self._known_latest is not None and step > self._known_latest
        with Batch() as admission:
            if not is_next and self._team().rank == 0:
                admission.submit(None, admit)
            share.detach()
            admission.wait()
        return share, numbers, next(iter(attempts), None)

    def _write(
        self,
        team: Team,
        step: int,
        overwrite: bool,
        share: Share,
        metrics: Metrics,
        admitted: Attempt | None,
    ) -> None:
        folder, retention = self._folder, self._retention()
        supply, metadata = share.among(team) if self._ranks else share.alone()

        def admit() -> Attempt:
            return admitted or folder.admit(step, overwrite, metrics, retention)

        def write(attempt: str) -> list[StepFile]:
            name = f"{attempt}/{data_file(team.rank if self._ranks else None)}"
            url = paths.join(self.url, name)
            try:
                folder.backend.ensure_parent(url)
                header, size = write_file(folder.backend, url, supply, supply.tensors, metadata)
            except errors.NotFoundError as error:
                if not folder.backend.local_path(url):
                    raise
                cause = f"step {step} was not saved: a rival deleted its folder meanwhile"
                raise errors.AbortedError(self.url, cause) from error
            return [StepFile(name, size, crc32c(header))]

        self._known_latest = None
        self._known_latest = publish(folder, team, admit, write, metrics, retention)

    def _change(self, step: int, change: Callable[[int], None]) -> None:
        def check() -> int:
            self.wait()
            return self._folder.checked(step)

        team = self._team()
        chosen = self._agreed(team, "step", check)
        on_first(team, lambda: self._turns.run(lambda: change(chosen)))

    def _agreed(self, team: Team, what: str, function: Callable[[], _Result]) -> _Result:
        """What `function` gives, which must be the same on every rank."""
        first, *others = dict.fromkeys(team.gather(function))
        if others:
            raise errors.InvalidArgumentError(
                self.url, f"the ranks disagree about the {what}: {first} and {others[0]}"
            )
        return first

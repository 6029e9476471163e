"""Checkpoints of Hugging Face's `Trainer` in a bucket."""

import json
import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock

from tffs import errors
from tffs.checkpoints.arrays.frameworks import require
from tffs.checkpoints.ranks import Ranks
from tffs.checkpoints.training import copied_steps
from tffs.checkpoints.training.retention import Retention
from tffs.checkpoints.training.run_folder import RunFolder
from tffs.checkpoints.training.team import Alone, Team, on_first, publish
from tffs.core import paths
from tffs.core.statuses import os_errors
from tffs.options import StorageOptions

__all__ = ["TffsCallback"]

transformers = require(__name__, "transformers")


class TffsCallback(transformers.TrainerCallback):  # type: ignore[misc, name-defined]
    """Publishes each of a `Trainer`'s checkpoints as a step of a run, whole or not at all.

    The `Trainer` writes to a local `output_dir` as ever, and waits while the callback uploads. A
    failure is raised on every rank. The step that the `Trainer` holds to be its best is never
    pruned. `tffs steps`, `tffs.load` and a `CheckpointManager`'s `steps`, `metrics`, `best`,
    `delete` and `rollback` work on the run's folder.

    Args:
        url: The run's folder.
        keep: How many of the newest steps to keep there. None keeps every step.
        keep_every: Also keep each step that is a multiple of this.
        storage_options: A dict of options, or a `tffs.Options`.

    Raises:
        InvalidArgumentError: An argument is wrong, or the `Trainer`'s `output_dir` is a URL.
        FailedPreconditionError: Training begins below the run's latest step.

    Example:
        ```python
        callback = TffsCallback("gs://bucket/tuning", keep=2)
        resume = callback.download("output")  # For trainer.train(resume_from_checkpoint=resume).
        ```
    """

    def __init__(
        self,
        url: paths.PathArgument,
        keep: int | None = 3,
        keep_every: int | None = None,
        *,
        storage_options: StorageOptions = None,
    ) -> None:
        self.url = paths.resolve(url)
        self._run, self._retention = (
            RunFolder(self.url, storage_options),
            Retention(keep, keep_every),
        )
        self._retention.check(self.url)
        self._step = 0
        """The step that this job last saved, or began at."""

    def download(self, output_dir: str | os.PathLike[str], step: int | None = None) -> str | None:
        """Put a step into `output_dir/checkpoint-N`, in place of whatever is there.

        Every rank calls it, and each disk gets the files once. The best step comes too, for
        `load_best_model_at_end`.

        Args:
            output_dir: The `Trainer`'s local folder.
            step: The latest by default.

        Returns:
            That folder, for `resume_from_checkpoint`. None if the run has no step yet.

        Raises:
            NotFoundError: There is no such step.
            DataLossError: A file is not as it was saved.

        Example:
            ```python
            assert TffsCallback("gs://bucket/not-begun").download("output") is None
            ```
        """
        local, listing = _local_folder(output_dir), self._run.list()
        chosen = listing.latest if step is None else self._run.checked(step)
        if chosen is None:
            return None
        with os_errors(local):
            os.makedirs(local, exist_ok=True)
        with FileLock(paths.join(local, ".tffs-download.lock")):
            folder = self._download(chosen, local)
            state = json.loads(Path(folder, "trainer_state.json").read_bytes())
            if (best := state.get("best_global_step")) != chosen and best in listing.manifests:
                self._download(best, local)
        return folder

    def on_init_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        _local_folder(args.output_dir)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        _local_folder(args.output_dir)
        self._step = state.global_step
        latest = on_first(self._team(args), lambda: self._run.list().latest)
        if latest is not None and latest > self._step:
            otherwise = (
                f"To abandon the later steps, call CheckpointManager(url).rollback({self._step})"
                if self._step
                else "To start afresh, give the callback another folder"
            )
            raise errors.FailedPreconditionError(
                self.url,
                f"it holds step {latest}, and training begins at {self._step}. To continue, pass "
                f"resume_from_checkpoint=callback.download(args.output_dir). {otherwise}",
            )

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        step, run, team = state.global_step, self._run, self._team(args)
        local = paths.join(_local_folder(args.output_dir), f"checkpoint-{step}")
        metrics = {
            name: value
            for entry in state.log_history
            if entry.get("step") == step
            for name, value in entry.items()
            if name != "step" and isinstance(value, int | float)
        }
        retention = replace(self._retention, pinned=getattr(state, "best_global_step", None))
        # A Trainer saves its last step twice if that also ends an epoch.
        admit = partial(run.admit, step, step == self._step, metrics, retention)
        upload = partial(copied_steps.upload, run, copied_steps.own_files(run.storage, team, local))
        publish(run, team, admit, upload, metrics, retention)
        self._step = step

    def _download(self, step: int, local: str) -> str:
        if not (found := self._run.read(step)):
            raise self._run.no_step(step, self._run.list().manifests)
        if not found.is_copy:
            raise errors.FailedPreconditionError(
                self.url, f"a CheckpointManager saved step {step}; read it with its load()"
            )
        folder = paths.join(local, f"checkpoint-{step}")
        copied_steps.download(self._run, found, folder)
        return folder

    def _team(self, args: Any) -> Team:
        if args.world_size == 1:
            return Alone()
        distributed = require(self.url, "torch.distributed")
        if not distributed.is_initialized():
            raise errors.UnimplementedError(self.url, "several processes need torch.distributed")
        return Ranks(self.url, distributed.group.WORLD)


def _local_folder(output_dir: str | os.PathLike[str]) -> str:
    if "://" in (text := os.fspath(output_dir)):
        raise errors.InvalidArgumentError(
            text,
            "a Trainer takes its output_dir for a local path. Give it a local folder, and give "
            "this URL to TffsCallback",
        )
    return os.path.abspath(os.path.expanduser(text))

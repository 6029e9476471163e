"""A manager's changes, made one at a time on a worker while their callers only wait.

So threads may share the manager, and a signal handler may call it from inside another call.
"""

import threading
import warnings
from collections import deque

from tffs.runtime.fork import PerProcess
from tffs.runtime.workers import Batch, Bell, Pool, Task


class Turns(PerProcess):
    """A forked child begins with none: the parent's saves stay the parent's."""

    def _reset(self) -> None:
        self._pool, self._bell = Pool(1), Bell()
        self._unfinished: set[Batch] = set()
        self._failures: deque[BaseException] = deque()

    def run(self, task: Task) -> None:
        """Wait for the task's turn and its end. Ctrl-C cancels it."""
        with Batch() as batch:
            batch.submit(self._pool, task)
            batch.wait()

    def start(self, task: Task, what: str) -> None:
        """Leave the task to the background. `wait` raises its failure."""
        # The task's objects must be freed before `settle` returns. Freeing one of torch's on a
        # daemon thread while the interpreter exits aborts the process.
        tasks = [task]

        def run() -> None:
            try:
                tasks.pop()()
            except BaseException as error:
                self._failures.append(error)
                # The script may end without another call, and must not lose a step in silence.
                warnings.warn(f"{what} was not saved: {error}", RuntimeWarning, stacklevel=1)
            finally:
                self._unfinished.discard(batch)
                self._bell.ring()

        batch = Batch()
        batch.submit(self._pool, run)
        self._unfinished.add(batch)
        try:
            # Workers are daemons. This thread makes the interpreter wait before it exits.
            threading.Thread(target=self.settle, name="tffs-save", daemon=False).start()
        except RuntimeError:  # It is exiting already.
            self.settle()

    def wait(self) -> None:
        """Wait for what was started so far, and raise one failure that no caller has had."""
        self.settle()
        try:
            failure = self._failures.popleft()
        except IndexError:
            return
        raise failure

    def settle(self) -> None:
        batches = self._unfinished.copy()
        self._bell.wait_until(
            lambda: all(it.done or it not in self._unfinished for it in batches), self._pool.revive
        )
        self._unfinished -= batches

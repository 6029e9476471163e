"""Worker threads whose work can be cancelled.

`concurrent.futures` does not serve: it cannot stop a running task, refuses work once the
interpreter has begun to exit, and holds that exit up.
"""

import _thread
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Self, TypeVar

from tffs.errors import CancelledError
from tffs.runtime.fork import PerProcess

TICK = 0.05
"""The longest that any wait goes without looking for a cancellation."""

Task = Callable[[], object]
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class _Current(threading.local):
    batch: "Batch | None" = None


_current = _Current()


def check_cancelled() -> None:
    """Raise if this thread works for a batch that was cancelled, or that has failed."""
    batch = _current.batch
    while batch is not None:
        if batch.stopped:
            raise CancelledError("", "the operation was cancelled")
        batch = batch.parent


def sleep(seconds: float) -> None:
    until = time.monotonic() + seconds
    while (left := until - time.monotonic()) > 0:
        check_cancelled()
        time.sleep(min(left, TICK))


class Pool(PerProcess):
    """Up to `size` daemon threads, which live only while there is work."""

    def __init__(self, size: int) -> None:
        self.size = size
        super().__init__()

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._queue: deque[Batch] = deque()
        self._workers = 0

    def _schedule(self, batch: "Batch") -> None:
        with self._lock:
            self._queue.append(batch)
            if self._workers >= self.size:
                return
            self._workers += 1
        try:
            # Thread.start() waits for the thread to run: 10 ms each beside a busy Python thread.
            _thread.start_new_thread(self._work, ())
        except RuntimeError:  # The interpreter is exiting, and starts no more threads.
            self._work()

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._queue:
                    self._workers -= 1
                    return
                batch = self._queue.popleft()
            batch._run_next(self)


class Batch:
    """Tasks that succeed or fail together. The first failure stops the others.

    Once `wait` or `cancel` has returned or raised, no task is running or will run.
    """

    def __init__(self) -> None:
        self.parent = _current.batch
        self.stopped = False
        self.error: BaseException | None = None
        self._pid = os.getpid()
        self._changed = threading.Condition()
        self._waiting: dict[Pool, deque[Task]] = {}
        self._running = 0

    def submit(self, pool: Pool, task: Task) -> None:
        with self._changed:
            if self.stopped:
                return
            self._waiting.setdefault(pool, deque()).append(task)
        pool._schedule(self)

    def _run_next(self, pool: Pool) -> None:
        with self._changed:
            if not self._waiting.get(pool):
                return
            task = self._waiting[pool].popleft()
            self._running += 1
        outer, _current.batch = _current.batch, self
        try:
            task()
        except BaseException as error:
            self.stop(error)
        finally:
            _current.batch = outer
            del task  # It may hold the caller's buffers.
            with self._changed:
                self._running -= 1
                if self.done:
                    self._changed.notify_all()

    def stop(self, error: BaseException) -> None:
        with self._changed:
            if not self.stopped:
                self.stopped, self.error = True, error
                self._waiting.clear()

    @property
    def done(self) -> bool:
        return not self._running and not any(self._waiting.values())

    def wait(self) -> None:
        """Block until every task has ended, and raise the first failure."""
        try:
            with self._changed:
                while not self.done:
                    check_cancelled()
                    self._changed.wait(TICK)
        except BaseException:
            self.cancel()
            raise
        if self.error is not None:
            raise self.error

    def abandon(self) -> None:
        """Stop the tasks without waiting for them. Only for tasks that own their buffers."""
        if self._pid == os.getpid() and not self.done:
            self.stop(CancelledError("", "the operation was cancelled"))

    def cancel(self) -> None:
        self.abandon()
        if self._pid == os.getpid():
            with self._changed:
                while not self.done:
                    self._changed.wait(TICK)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()


def run_each(
    function: Callable[[_Item], _Result], items: Iterable[_Item], limit: int = 64
) -> list[_Result]:
    """`[function(item) for item in items]`, up to `limit` at a time.

    The threads are this call's own, so `function` may wait on the shared pools without deadlock.
    """
    work = list(items)
    if len(work) <= 1 or limit == 1:
        return [function(item) for item in work]
    results: dict[int, _Result] = {}
    numbered = deque(enumerate(work))

    def drain() -> None:
        while True:
            check_cancelled()
            try:
                index, item = numbered.popleft()
            except IndexError:
                return
            results[index] = function(item)

    pool = Pool(min(limit, len(work)))
    with Batch() as batch:
        for _ in range(pool.size):
            batch.submit(pool, drain)
        batch.wait()
    return [results[index] for index in range(len(work))]

"""Appendable files: flushed bytes wait in a queue, and one thread commits them in batches."""

import logging
import threading
import time
from weakref import WeakValueDictionary

from cachetools import LRUCache

from tffs.backends.gcs.append.appender import Addition, Appender
from tffs.backends.gcs.reader import Downloads
from tffs.backends.gcs.resources import Resource
from tffs.backends.gcs.upload.content import Uploads
from tffs.core.backend import WritableFile, inherited_writer
from tffs.errors import InternalError, StatusError
from tffs.options import MIB
from tffs.runtime.budget import MemoryBudget
from tffs.runtime.fork import ForkAware, PerProcess
from tffs.runtime.workers import TICK, check_cancelled

_SECONDS_BETWEEN_COMMITS = 1.05  # GCS allows one write a second to a name.
_BUFFER_SIZE = MIB
_URGENT_BACKLOG = 16 * MIB
_MOST_BACKLOG = 64 * MIB


class AppendQueue(ForkAware):
    """Thread-safe. A failure is final: a later record must not land after a lost one."""

    def __init__(self, url: str, appender: Appender, size: int, backlog: MemoryBudget) -> None:
        super().__init__()
        self.url, self.size = url, size
        self.failure: StatusError | None = None
        self.inherited = False
        self._appender, self._backlog = appender, backlog
        self._changed = threading.Condition()
        self._waiting: list[bytes] = []
        self._waiting_bytes = self._handed = self._committed = self._wanted_now = 0
        self._next_commit = 0.0
        self._running = False
        self._waiters = 0

    def check(self) -> None:
        if self.failure:
            raise self.failure

    def hand_over(self, data: bytes) -> None:
        """Queue whole records; none at all still creates the object. Waits on a full backlog."""
        self.check()
        self._backlog.reserve(len(data))
        self._backlog.promise_release(len(data))
        with self._changed:
            if self.failure:
                self._backlog.release(len(data), promised=True)
                raise self.failure
            self._waiting.append(data)
            self._waiting_bytes += len(data)
            self.size += len(data)
            self._handed += 1
            if self._waiting_bytes >= _URGENT_BACKLOG:
                self._hurry()
            if self._running:
                return
            self._running = True
        # Not a daemon, so that exit waits for it. But once exit has begun, nothing would.
        if threading.main_thread().is_alive():
            try:
                threading.Thread(target=self._commit_all, name="tffs-append", daemon=False).start()
                return
            except RuntimeError:
                pass
        self._commit_all()

    def _hurry(self) -> None:
        self._wanted_now = self._handed
        self._changed.notify_all()

    def drain(self) -> None:
        """Wait until all that was handed over is stored."""
        with self._changed:
            self._hurry()
            goal = self._handed
            self._waiters += 1
            try:
                while self._committed < goal and not self.failure:
                    check_cancelled()
                    self._changed.wait(TICK)
            finally:
                self._waiters -= 1
        self.check()

    def _commit_all(self) -> None:
        while True:
            with self._changed:
                if not self._waiting:
                    self._running = False
                    return
                self._changed.wait_for(
                    lambda: self._wanted_now > self._committed,
                    max(self._next_commit - time.monotonic(), 0),
                )
                records, self._waiting, self._waiting_bytes = self._waiting, [], 0
            self._commit(records)

    def _commit(self, records: list[bytes]) -> None:
        size = sum(map(len, records))
        try:
            # Each piece costs a system call, so only large ones are worth not joining.
            pieces = [b"".join(records)] if size < _URGENT_BACKLOG else records
            self._appender.append(Addition.of(lambda: pieces))
        except BaseException as error:
            self._fail(error, size)
        else:
            with self._changed:
                self._committed += len(records)
                self._next_commit = time.monotonic() + _SECONDS_BETWEEN_COMMITS
                self._changed.notify_all()
        finally:
            self._backlog.release(size, promised=True)

    def _fail(self, error: BaseException, size: int) -> None:
        failure = error if isinstance(error, StatusError) else InternalError(self.url, repr(error))
        with self._changed:
            unconfirmed = size + self._waiting_bytes
            failure.strerror = f"{failure.strerror}; the last {unconfirmed} bytes are not confirmed"
            self._backlog.release(self._waiting_bytes, promised=True)
            self.failure, self._waiting, self._waiting_bytes = failure, [], 0
            if not self._waiters:  # The program may never make the call that would raise it.
                logging.getLogger("tffs").error("append failed: %s", failure)
            self._changed.notify_all()

    def _after_fork(self) -> None:
        self.inherited, self.failure = True, inherited_writer(self.url)


class GcsAppendableFile(WritableFile):
    def __init__(self, queue: AppendQueue, *, exists: bool, close_waits: bool) -> None:
        self.url, self._queue, self._close_waits = queue.url, queue, close_waits
        self._pending = bytearray()
        self._position, self._exists = queue.size, exists

    def write(self, data: bytes | memoryview, *, borrow: bool = False) -> None:
        self._queue.check()
        self._pending += data
        self._position += len(data)
        if len(self._pending) >= _BUFFER_SIZE:
            self.flush()

    def tell(self) -> int:
        return self._position

    def flush(self) -> None:
        if self._queue.inherited:
            return
        self._queue.check()
        if self._pending or not self._exists:
            self._queue.hand_over(bytes(self._pending))
            self._pending, self._exists = bytearray(), True

    def sync(self) -> None:
        if not self._queue.inherited:
            self.flush()
            self._queue.drain()

    def close(self) -> None:
        if self._close_waits:
            self.sync()
        else:
            self.flush()

    def discard(self) -> None:
        self._pending, self._exists = bytearray(), True


class AppendQueues(PerProcess):
    """Opens appendable files. Where `close` does not wait, a file that is opened again joins
    its predecessor's queue, to keep the order and to share its commits."""

    def __init__(self, uploads: Uploads, downloads: Downloads) -> None:
        self._uploads, self._downloads, self._api = uploads, downloads, downloads.api
        # Apart from the shared budget, so that a large save cannot starve a log.
        self._backlog = MemoryBudget(_MOST_BACKLOG)
        super().__init__()

    def _reset(self) -> None:
        self._lock = threading.Lock()
        # A queue lives on while its thread commits, or a file is open, or it is in `_recent`.
        self._shared: WeakValueDictionary[str, AppendQueue] = WeakValueDictionary()
        self._recent: LRUCache[str, AppendQueue] = LRUCache(256)

    def open(self, url: str, resource: Resource) -> WritableFile:
        close_waits = self._api.options.append_close_waits
        with self._lock:
            queue = self._shared.get(url)
            if queue and queue.failure:
                del self._shared[url]
                raise queue.failure
        if queue:
            return GcsAppendableFile(queue, exists=queue.size > 0, close_waits=close_waits)
        base = self._api.stat(url)
        appender = Appender(self._uploads, self._downloads, url, resource, base)
        queue = AppendQueue(url, appender, base.size if base else 0, self._backlog)
        if not close_waits:
            with self._lock:
                queue = self._recent[url] = self._shared.setdefault(url, queue)
        return GcsAppendableFile(queue, exists=base is not None, close_waits=close_waits)

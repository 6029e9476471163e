"""New content of any size for an object, in bounded memory."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tffs import errors
from tffs.backends.gcs.mutations import Mutations
from tffs.backends.gcs.resources import Resource
from tffs.backends.gcs.upload.parts import Parts
from tffs.backends.gcs.upload.session import ResumableSession
from tffs.core import paths
from tffs.core.stat import Stat
from tffs.net.transport import Body
from tffs.options import KIB, MIB
from tffs.runtime.budget import MemoryBudget
from tffs.runtime.workers import Batch, Pool

LARGEST_SINGLE_REQUEST = 16 * MIB
_PART = 8 * MIB
_SMALLEST_PART = MIB
_RESERVATION_STEP = 256 * KIB
_SMALLEST_KEPT = 64 * KIB


class Uploads:
    """What all of a storage's uploads share."""

    def __init__(self, mutations: Mutations, budget: MemoryBudget) -> None:
        self.mutations, self.budget = mutations, budget
        self.pool = Pool(mutations.api.options.concurrency)


class Upload:
    """One request if small; else parallel parts that are composed, or failing that a session."""

    def __init__(
        self, uploads: Uploads, url: str, resource: Resource, if_version: str | None
    ) -> None:
        self._uploads, self._budget = uploads, uploads.budget
        self._url, self._resource, self._if_version = url, resource, if_version
        self._pieces: list[bytes | bytearray | memoryview] = []
        self._buffered = self._reserved = self._shipped = 0
        self._parts = Parts(uploads.mutations, url, resource)
        self._session: ResumableSession | None = None
        self._batch = Batch()
        self._uploaded: dict[int, Stat] = {}
        self._lock = threading.Lock()
        self._in_flight: dict[int, int] = {}

    def write(self, data: bytes | memoryview, *, borrow: bool = False) -> None:
        view = memoryview(data)
        keep = len(view) >= _SMALLEST_KEPT and (borrow or isinstance(view.obj, bytes))
        with self._naming_the_target():
            while view:
                if self._buffered == self._part_size():
                    self._ship()
                piece = view[: self._part_size() - self._buffered]
                view = view[len(piece) :]
                within_budget = self._reserve(len(piece))
                if keep:
                    self._pieces.append(piece)
                elif len(piece) >= _SMALLEST_KEPT:
                    self._pieces.append(bytes(piece))
                elif self._pieces and isinstance(last := self._pieces[-1], bytearray):
                    last += piece
                else:
                    self._pieces.append(bytearray(piece))
                self._buffered += len(piece)
                if not within_budget and self._buffered >= _SMALLEST_PART:
                    self._ship()

    def _part_size(self) -> int:
        return _PART if self._shipped else LARGEST_SINGLE_REQUEST

    def _reserve(self, size: int) -> bool:
        missing = self._buffered + size - self._reserved
        if missing <= 0:
            return True
        step = max(missing, min(self._reserved, _RESERVATION_STEP))
        within_budget = self._budget.reserve(step)
        self._reserved += step
        return within_budget

    def _ship(self) -> None:
        if self._batch.stopped:
            self._batch.wait()
        # No byte is let go before it is known that parts can be joined and removed.
        if not self._shipped and not self._parts.are_possible():
            self._session = ResumableSession(
                self._uploads.mutations, self._url, self._resource, self._if_version
            )
        if self._session:
            self._session.add(self._pieces)
            self._budget.release(self._reserved)
        else:
            offset, pieces = self._shipped, self._pieces
            with self._lock:
                self._in_flight[offset] = self._reserved
            self._budget.promise_release(self._reserved)
            self._batch.submit(self._uploads.pool, lambda: self._upload_part(offset, pieces))
        self._shipped += self._buffered
        self._pieces, self._buffered, self._reserved = [], 0, 0
        if self._batch.stopped:
            self._batch.wait()

    def _upload_part(self, offset: int, pieces: Body) -> None:
        try:
            self._uploaded[offset] = self._parts.upload(pieces)
        except BaseException as error:
            # The queued parts will never run, and other files may be waiting for their memory.
            self._batch.stop(error)
            self._release(list(self._in_flight))
            raise
        self._release([offset])

    def _release(self, offsets: list[int]) -> None:
        with self._lock:
            size = sum(self._in_flight.pop(offset, 0) for offset in offsets)
        self._budget.release(size, promised=True)

    def finish(self) -> Stat:
        try:
            with self._naming_the_target():
                if self._session:
                    return self._session.finish(self._pieces)
                if not self._shipped:
                    return self._uploads.mutations.upload(
                        self._url, self._pieces, self._resource, self._if_version
                    )
                if self._buffered:
                    self._ship()
                self._batch.wait()
                parts = [self._uploaded[offset] for offset in sorted(self._uploaded)]
                return self._parts.join(parts, self._if_version, consume=True)
        except BaseException:
            self.discard()
            raise
        finally:
            self._drop_buffer()

    def discard(self) -> None:
        self._batch.cancel()
        self._release(list(self._in_flight))
        self._drop_buffer()
        self._parts.discard()
        if session := self._session:
            self._session = None
            session.cancel()

    def _drop_buffer(self) -> None:
        self._budget.release(self._reserved)
        self._pieces, self._buffered, self._reserved = [], 0, 0

    @contextmanager
    def _naming_the_target(self) -> Iterator[None]:
        try:
            yield
        except errors.StatusError as error:
            if paths.is_temporary(str(error.filename)):
                error.filename = self._url
            raise

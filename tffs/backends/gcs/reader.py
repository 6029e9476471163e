"""Random access to one generation of an object."""

import threading
from collections.abc import Callable, Iterator

from tffs import errors
from tffs.backends.gcs.api import Api, object_path
from tffs.backends.gcs.download import Receiver, describe_download
from tffs.backends.gcs.ledger import ledger_of
from tffs.core.checksums import combine
from tffs.core.ranges import BytesToFill, Request, clamp
from tffs.core.stat import Stat
from tffs.net.retry import Attempts, Transient
from tffs.net.stragglers import Field, Straggling
from tffs.net.transport import Reply
from tffs.options import KIB, MIB
from tffs.runtime.fork import PerProcess
from tffs.runtime.random_access import RandomAccessFile
from tffs.runtime.workers import Pool

_SMALLEST_PART, _LARGEST_PART = 2 * MIB, 16 * MIB
_MOST_REPLACEMENTS = 3


class Downloads:
    """What all of a storage's readers share."""

    def __init__(self, api: Api) -> None:
        self.api, self.field = api, Field()
        self.large = Pool(api.options.concurrency)
        # Small requests spend their time waiting for the first byte, so more of them fit.
        self.small = Pool(2 * api.options.concurrency)

    def get(
        self, url: str, span: str, generation: str | None, on_idle: Callable[[], None] | None = None
    ) -> Reply:
        query = {"alt": "media", "generation": generation}
        target = self.api.target(url, "/download" + object_path(url), query)
        # Without gzip here, the server would decode a gzip-encoded object and ignore the range.
        headers = {"Range": f"bytes={span}", "Accept-Encoding": "gzip"}
        return self.api.send(url, "GET", target, headers=headers, on_idle=on_idle)

    def probe(self, url: str, start: int, end: int | None) -> "GcsRandomAccessFile":
        """Open by reading `[start:end]`, a range or a suffix: the reply serves as a stat."""

        def attempt() -> tuple[GcsRandomAccessFile, int, BytesToFill, Receiver]:
            with self.get(url, f"{start}-{end - 1}" if end else str(start), None) as reply:
                stat, body_start = describe_download(url, reply)
                offset, size = clamp(start, end, stat.size)
                data = BytesToFill(size)
                targets = [(offset, data.getbuffer())] if size else []
                receiver = Receiver(url, Request(offset, offset + size, targets))
                try:
                    receiver.receive(reply, body_start, lambda _: None)
                except Transient:
                    if receiver.position == offset:
                        raise
                    self.api.counters.add("retries")
                finally:
                    self.api.counters.add("bytes_read", reply.received)
                return GcsRandomAccessFile(self, stat), offset, data, receiver

        file, offset, data, receiver = self.api.retry.run(attempt)
        file.complete(receiver)
        if offset == 0 and receiver.stop == file.size:
            file.check(receiver.checksum)
        file.held = {offset: data.getvalue()}
        return file


class GcsRandomAccessFile(RandomAccessFile, PerProcess):
    """Keeps to its generation's bytes and size, even while appends replace that generation."""

    max_gap, short_part = 64 * KIB, 512 * KIB

    def __init__(self, downloads: Downloads, stat: Stat) -> None:
        RandomAccessFile.__init__(self, stat)
        PerProcess.__init__(self)
        self._downloads, self._api = downloads, downloads.api
        # A stat made from a download's headers has no ledger.
        self._lineage = ledger_of(stat).lineage if stat.details else None
        self._last_confirmed = stat.version
        self._growing = False

    def _reset(self) -> None:
        self._confirming = threading.Lock()

    def pool_for(self, request: Request) -> Pool:
        return self._downloads.small if request.size < MIB else self._downloads.large

    def request_sizes(self, total: int) -> Iterator[int]:
        # Shrinking parts keep the streams out of step, and make them all finish together.
        while True:
            share = total // self._downloads.large.size
            size = min(max(share, _SMALLEST_PART), _LARGEST_PART) // MIB * MIB
            total -= size
            yield size

    def stored_checksum(self) -> int | None:
        if self.stat.crc32c is None and not self.stat.details:  # A 206 need not carry it.
            found = self._api.stat(self.url)
            if found and found.version == self.stat.version:
                self.stat = found
        return self.stat.crc32c

    def fetch(self, request: Request) -> int:
        receiver = Receiver(self.url, request)
        self.complete(receiver)
        return receiver.checksum

    def complete(self, receiver: Receiver) -> None:
        attempts, replacements = Attempts(self._api.retry), 0
        while (position := receiver.position) < receiver.stop:
            try:
                self._receive_rest(receiver, may_replace=replacements < _MOST_REPLACEMENTS)
            except Straggling:
                replacements += 1
                self._api.counters.add("replaced_replies")
            except errors.OutOfRangeError as error:
                raise self._replaced() from error
            except errors.NotFoundError:
                was_growing = self._growing
                self._confirm_growth(None)
                if was_growing:
                    attempts.pause_after(Transient(self._replaced(), in_doubt=False))
            except Transient as failure:
                if receiver.position > position:
                    attempts.progressed()
                attempts.pause_after(failure)

    def _receive_rest(self, receiver: Receiver, *, may_replace: bool) -> None:
        span = f"{receiver.position}-{receiver.stop - 1}"
        # Appends can come faster than a stat and a read, so a growing file is checked afterwards.
        generation = None if self._growing else self.stat.version
        with self._downloads.field.watching(receiver.stop - receiver.position) as watch:

            def on_bytes(count: int) -> None:
                watch.received += count
                if may_replace:
                    watch.check()

            with self._downloads.get(self.url, span, generation, lambda: on_bytes(0)) as reply:
                try:
                    found, start = describe_download(self.url, reply)
                    if found.version != self.stat.version:
                        self._confirm_growth(found.version)
                    receiver.receive(reply, start, on_bytes)
                finally:
                    self._api.counters.add("bytes_read", reply.received)

    def _confirm_growth(self, generation: str | None) -> None:
        """Raise unless the object has only been appended to. A lineage never comes back, so
        that also holds for every generation between ours and the present one."""
        with self._confirming:
            if generation == self._last_confirmed:
                return
            now = self._api.stat(self.url)
            if now is None or not self.is_start_of(now, any_writer=False):
                raise self._replaced()
            self._lineage = ledger_of(now).lineage
            self._last_confirmed, self._growing = now.version, True

    def is_start_of(self, later: Stat, *, any_writer: bool) -> bool:
        """Whether `later` is these bytes and more. Unless `any_writer`, only by our appends."""
        ledger = ledger_of(later)
        if later.size < self.size:
            return False
        if self.stat.version == later.version or ledger.lineage in (
            self._lineage,
            self.stat.version,
        ):
            return True
        if not any_writer and (self._lineage is not None or not ledger.commit):
            return False
        # With no ledger to go by, our checksum and that of the new bytes must make up the whole.
        checksum = self.stat.crc32c
        if checksum is None:
            return False
        grown = GcsRandomAccessFile(self._downloads, later)
        scratch = memoryview(bytearray(min(later.size - self.size, _LARGEST_PART)))
        for start in range(self.size, later.size, _LARGEST_PART):
            piece = scratch[: later.size - start]
            added = grown.fetch(Request(start, start + len(piece), [(start, piece)]))
            checksum = combine(checksum, added, len(piece))
        return checksum == later.crc32c

    def _replaced(self) -> errors.AbortedError:
        # Never NOT_FOUND, which a mapper would take for an absent key.
        return errors.AbortedError(
            self.url, "it was replaced or deleted while it was being read; open it again"
        )

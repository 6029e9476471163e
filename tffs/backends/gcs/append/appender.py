"""Adding bytes to an object exactly once, against other writers and lost replies."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from tffs import errors
from tffs.backends.gcs.ledger import Ledger, ledger_of, new_id
from tffs.backends.gcs.mutations import is_lost_race, verified
from tffs.backends.gcs.reader import Downloads, GcsRandomAccessFile
from tffs.backends.gcs.resources import Resource, inheritable, placement
from tffs.backends.gcs.upload.content import LARGEST_SINGLE_REQUEST, Upload, Uploads
from tffs.backends.gcs.upload.parts import Parts
from tffs.core import paths
from tffs.core.backend import ABSENT
from tffs.core.checksums import combine, crc32c
from tffs.core.stat import Stat
from tffs.net.retry import Attempts, Transient
from tffs.options import MIB
from tffs.runtime.random_access import Coverage, Read, start_reads

_REUPLOAD_STEP = 32 * MIB
_LONGEST_RACE_PAUSE = 0.1


@dataclass(frozen=True, slots=True)
class Addition:
    """Bytes to append, which can be gone through more than once."""

    pieces: Callable[[], Iterable[bytes]]
    size: int
    checksum: int

    @classmethod
    def of(cls, pieces: Callable[[], Iterable[bytes]]) -> "Addition":
        size = checksum = 0
        for piece in pieces():
            size, checksum = size + len(piece), crc32c(piece, checksum)
        return cls(pieces, size, checksum)


class Appender:
    """One writer's appends to one object. Serves one thread at a time."""

    def __init__(
        self,
        uploads: Uploads,
        downloads: Downloads,
        url: str,
        resource: Resource,
        base: Stat | None,
        *,
        exclusive: bool = False,
    ) -> None:
        """`resource` is for an object that has to be created. An `exclusive` appender is
        ABORTED if `base` is replaced; any other starts anew."""
        self._uploads, self._downloads = uploads, downloads
        self._mutations, self._api = uploads.mutations, downloads.api
        self._url, self._resource, self._base = url, resource, base
        self._lineage = ledger_of(base).lineage if exclusive and base else None
        self._writer = new_id()[:12]
        self._parts = Parts(self._mutations, url, {})
        self._staged: Stat | None = None

    def append(self, addition: Addition) -> None:
        attempts = Attempts(self._api.retry)
        try:
            while not self._try(addition):
                busy = errors.AbortedError(self._url, "other writers keep getting in first")
                # A pause that kept growing would starve the writer who has lost most often.
                attempts.pause_after(Transient(busy, in_doubt=False), longest=_LONGEST_RACE_PAUSE)
                before, self._base = self._base, self._api.stat(self._url)
                if before == self._base:  # No rival, so it was our temporary that was missing.
                    self._unstage()
        except errors.StatusError as error:
            if paths.is_temporary(str(error.filename)):
                error.filename = self._url
            raise
        finally:
            self._unstage()
            self._mutations.on_change(self._url)

    def _try(self, addition: Addition) -> bool:
        """Whether it landed on what we last saw of the object. False means certainly not."""
        base = self._base
        old = ledger_of(base) if base else Ledger(new_id(), 0, 0)
        if self._lineage not in (None, old.lineage):
            raise errors.AbortedError(self._url, "it was replaced or deleted after sync()")
        if base and not addition.size:
            return True
        checksum = combine(old.crc32c or 0, addition.checksum, addition.size)
        ledger = old.after_append(self._writer, (old.size or 0) + addition.size, checksum)
        resource = ledger.stamp(inheritable(base.details) if base else self._resource)
        try:
            send = self._prepare(base, addition, resource, checksum)
        except errors.AbortedError:  # It was replaced while being read for a re-upload.
            return False
        in_doubt = False

        def attempt() -> Stat | None:
            nonlocal in_doubt
            try:
                return send()
            except Transient as failure:
                in_doubt |= failure.in_doubt
                raise
            except (errors.FailedPreconditionError, errors.NotFoundError) as error:
                if isinstance(error, errors.FailedPreconditionError) and not is_lost_race(error):
                    raise
                if base is None and not in_doubt and self._api.stat(self._url) is None:
                    raise  # No rival: it is the bucket that is missing.
                return None

        # The request is conditional, so repeating it until the answer is definite is harmless.
        if stat := self._api.retry.run(attempt):
            self._base = verified(stat, checksum)
        elif not (in_doubt and self._has_landed(ledger, created=base is None)):
            return False
        if self._staged and not (base and self._api.options.append_keeps_generations):
            self._parts.consumed([self._staged])
        return True

    def _prepare(
        self, base: Stat | None, addition: Addition, resource: Resource, checksum: int
    ) -> Callable[[], Stat]:
        """Upload what can go ahead, and return the one conditional request that commits."""
        url, options = self._url, self._api.options
        condition = base.version if base else ABSENT
        sources = [base] if base and options.append_mode == "compose" else []
        if not sources:
            if base:
                addition = self._after_content(base, addition, checksum)
            if addition.size <= LARGEST_SINGLE_REQUEST:
                self._unstage()
                body = list(addition.pieces())
                return partial(
                    self._mutations.upload_once, url, body, checksum, resource, condition
                )
        sources.append(self._stage(addition, resource))
        consume = base is None or not options.append_keeps_generations
        metageneration = base.details.get("metageneration") if base else None
        return partial(
            self._mutations.compose_once, url, sources, consume, resource, condition, metageneration
        )

    def _after_content(self, base: Stat, addition: Addition, checksum: int) -> Addition:
        def pieces() -> Iterable[bytes]:
            file, coverage = GcsRandomAccessFile(self._downloads, base), Coverage()
            for offset in range(0, base.size, _REUPLOAD_STEP):
                buffer = memoryview(bytearray(min(_REUPLOAD_STEP, base.size - offset)))
                with start_reads([Read(file, offset, buffer)], coverage=coverage) as batch:
                    batch.wait()
                yield bytes(buffer)
            yield from addition.pieces()

        return Addition(pieces, base.size + addition.size, checksum)

    def _stage(self, addition: Addition, resource: Resource) -> Stat:
        """The addition as a temporary, kept across lost races while its class still fits."""
        wanted = placement(resource)
        staged = self._staged
        is_same = staged and (staged.size, staged.crc32c) == (addition.size, addition.checksum)
        if staged and is_same and wanted.items() <= placement(staged.details).items():
            return staged
        self._unstage()
        self._parts = Parts(self._mutations, self._url, resource)
        if addition.size <= LARGEST_SINGLE_REQUEST:
            self._staged = self._parts.upload(list(addition.pieces()))  # Outside the shared pools.
            return self._staged
        upload = Upload(self._uploads, self._parts.new_name(), wanted, ABSENT)
        try:
            for piece in addition.pieces():
                upload.write(piece)
        except BaseException:
            upload.discard()
            raise
        self._staged = verified(upload.finish(), addition.checksum)
        return self._staged

    def _unstage(self) -> None:
        self._staged = None
        self._parts.discard()

    def _has_landed(self, attempted: Ledger, *, created: bool) -> bool:
        now = self._api.stat(self._url)
        ledger = ledger_of(now) if now else None
        if ledger and ledger.lineage == attempted.lineage:
            if ledger.writers.get(self._writer) == attempted.commit or created:
                self._base = now
                return True
            if ledger.floor < attempted.commit:
                return False
        elif created:  # A rival created it, under a lineage of its own.
            return False
        raise errors.AbortedError(
            self._url,
            "an append's reply was lost, and the object has changed too much since to tell "
            "whether it landed; it was not sent again",
        )

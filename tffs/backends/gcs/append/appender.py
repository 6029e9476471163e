"""Adding bytes to an object exactly once, against other writers and lost replies."""

import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from tffs import errors
from tffs.backends.gcs import commits
from tffs.backends.gcs.append.crowd import TurnTaker
from tffs.backends.gcs.ledger import Ledger, ledger_of, new_id
from tffs.backends.gcs.mutations import verified
from tffs.backends.gcs.reader import Downloads, GcsRandomAccessFile
from tffs.backends.gcs.resources import (
    DEFAULT_CONTENT_TYPE,
    Resource,
    inheritable,
    is_locked,
    placement,
)
from tffs.backends.gcs.upload.content import LARGEST_SINGLE_REQUEST, Upload, Uploads
from tffs.backends.gcs.upload.parts import Parts
from tffs.backends.gcs.upload.session import ResumableSession
from tffs.core import paths
from tffs.core.backend import ABSENT
from tffs.core.checksums import combine, crc32c
from tffs.core.stat import Stat
from tffs.net.retry import Attempts, Transient
from tffs.options import MIB
from tffs.runtime import workers
from tffs.runtime.log import log
from tffs.runtime.random_access import Coverage, Read, start_reads

_REUPLOAD_STEP = 32 * MIB
# A quick second try reuses its temporary, or a writer on a slow link would never be in time.
_SECONDS_BEFORE_REGATHER = 2.0
# GCS does not promise that a compose has deleted its sources by the time it shows.
_SECONDS_FOR_SOURCES_TO_GO = 1.0
_SECONDS_BEFORE_NOTICE = 10.0
_MOST_MISHAPS = 3

Send = Callable[[str | None], Stat]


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


class _TooSoon(Exception):
    """The name was written less than a second ago. Nothing landed."""

    def __init__(self, failure: Transient) -> None:
        self.failure = failure


class _LandedElsewhere(Exception):
    """The append landed on an object that has since been rotated, replaced or deleted."""


class Appender:
    """One writer's appends to one object. Serves one thread at a time."""

    def __init__(
        self,
        uploads: Uploads,
        downloads: Downloads,
        url: str,
        base: Stat | None,
        *,
        exclusive: bool = False,
    ) -> None:
        """An `exclusive` appender is ABORTED if `base` is replaced; any other starts anew."""
        self._uploads, self._downloads = uploads, downloads
        self._mutations, self._api = uploads.mutations, downloads.api
        self._url, self.base = url, base
        self._lineage = ledger_of(base).lineage if exclusive and base else None
        self._writer = new_id()[:12]
        self._turns = TurnTaker(self._writer)
        self._parts = Parts(self._mutations, url, {})
        self._staged: Stat | None = None
        self._staged_at = 0.0
        self._has_given_notice = False

    def append(self, gather: Callable[[], Addition], fields: Resource | None = None) -> None:
        """Append what `gather` last gave; it is asked again after a long wait. Set `fields` too.

        A lost race is someone else's progress, so only the server's failures can end this.
        """
        try:
            self._append(gather, fields or {})
            self._turns.won(self.base)
        except errors.StatusError as error:
            if paths.is_temporary(str(error.filename)):
                error.filename = self._url
            raise
        finally:
            self._unstage()
            self._mutations.on_change(self._url)

    def _append(self, gather: Callable[[], Addition], fields: Resource) -> None:
        attempts, began, mishaps = Attempts(self._api.retry), time.monotonic(), 0
        addition = gather()
        if self.base and not addition.size and _is_set(fields, self.base):
            return
        self._turns.saw(self.base)
        if rest := self._turns.rest():
            self._wait_for_turn(rest, began)
            addition = gather()
        while True:
            before, tried_at = self.base, time.monotonic()
            try:
                if self._try(addition, fields):
                    return
            except _TooSoon as refusal:
                self._turns.is_limited = True
                attempts.pause_after(refusal.failure, longest=0)
            except (errors.NotFoundError, errors.InvalidArgumentError) as error:
                # Our temporary was swept, or the object has moved to another storage class.
                if (mishaps := mishaps + 1) >= _MOST_MISHAPS or not (before and error.http_status):
                    raise
                self._unstage()
            self._turns.saw(self.base)
            self._wait_for_turn(self._turns.pause(self._age(), time.monotonic() - tried_at), began)
            if _version(self.base) != _version(before):
                attempts.progressed()
                mishaps = 0
            if not self._staged or time.monotonic() - self._staged_at > _SECONDS_BEFORE_REGATHER:
                addition = gather()

    def _wait_for_turn(self, pause: float, began: float) -> None:
        """Look at the object, which is cheap, until it would take a write."""
        while True:
            if time.monotonic() - began > _SECONDS_BEFORE_NOTICE and self._turns.rivals > 1:
                self._give_notice()
            workers.sleep(pause)
            self.base = self._api.stat(self._url)
            self._turns.saw(self.base)
            if not (self.base and self._turns.closed_for(self._age())):
                return
            pause = self._turns.pause(self._age(), 0)

    def _give_notice(self) -> None:
        if not self._has_given_notice:
            self._has_given_notice = True
            log(
                logging.WARNING,
                "%r takes one write a second; waiting in line with %d or more other writers",
                self._url,
                self._turns.rivals,
            )

    def _age(self) -> float:
        return self._api.server_time(time.time()) - (self.base.mtime_ns / 1e9 if self.base else 0)

    def _try(self, addition: Addition, fields: Resource) -> bool:
        """Whether it landed on what we last saw of the object. False means certainly not."""
        base = self.base
        old = ledger_of(base) if base else Ledger(new_id(), 0, 0)
        if self._lineage not in (None, old.lineage):
            raise errors.AbortedError(self._url, "it was replaced or deleted after sync()")
        if base and not addition.size and _is_set(fields, base):
            return True
        resource = _merged(inheritable(base.details) if base else {}, fields)
        if base:
            self._require_unlocked(base)
            resource |= placement(base.details)
        elif addition.size and not self._goes_up_in_parts(addition, resource):
            return self._create(addition, resource)
        checksum = combine(old.crc32c or 0, addition.checksum, addition.size)
        ledger = old.after_append(self._writer, (old.size or 0) + addition.size, checksum)
        try:
            send = self._prepare(base, addition, ledger.stamp(resource), checksum)
        except errors.AbortedError:  # It was replaced while being read for a re-upload.
            return False
        if base and self._staged and self._is_cooled(base, self._staged):
            self._warm(base)
            return False
        try:
            if not (stat := self._commit(send, partial(self._has_landed, ledger, addition))):
                return False
            if ledger_of(stat).lineage != ledger.lineage or stat.size == ledger.size:
                verified(stat, checksum)  # Unless rivals have already added to it.
        except _LandedElsewhere:
            self.base = self._api.stat(self._url)
        if self._staged and self._consumes(base):
            self._parts.consumed([self._staged])
        return True

    def _commit(self, send: Send, is_ours: Callable[[Stat | None], bool]) -> Stat | None:
        """Write over what we last saw of the object. None if a rival came first."""
        base, doubt = self.base, commits.Doubt()

        def send_in_turn(condition: str | None) -> Stat:
            try:
                return doubt.watch(partial(send, condition))
            except Transient as failure:
                if failure.error.http_status == 429 and not doubt:
                    raise _TooSoon(failure) from None
                raise

        try:
            self.base = commits.commit(
                self._api,
                self._url,
                _version(base),
                send_in_turn,
                is_ours,
                metageneration=base.details.get("metageneration") if base else None,
            )
        except commits.LostRace as race:
            self._api.counters.add("retries")
            self.base = race.now
            return None
        return self.base

    def _require_unlocked(self, base: Stat) -> None:
        # Under a retention policy our temporary would be locked, even if the object is no longer.
        is_retained = "retentionExpirationTime" in base.details
        if is_locked(base.details) or (is_retained and self._api.options.append_mode == "compose"):
            cause = "a retention policy or a hold forbids appending; write a new object instead"
            raise errors.PermissionDeniedError(self._url, cause)

    def _goes_up_in_parts(self, addition: Addition, resource: Resource) -> bool:
        parts = Parts(self._mutations, self._url, resource)
        return addition.size > LARGEST_SINGLE_REQUEST and parts.are_possible()

    def _create(self, addition: Addition, resource: Resource) -> bool:
        """Through a session, which can tell that it landed even after the object was rotated."""

        def attempt() -> bool:
            try:
                session = ResumableSession(self._mutations, self._url, resource, ABSENT)
                if addition.size > LARGEST_SINGLE_REQUEST:
                    for piece in addition.pieces():
                        session.add([piece])
                    self.base = session.finish([])
                else:
                    self.base = session.finish(list(addition.pieces()))
            except errors.AlreadyExistsError:
                return False
            except (errors.AbortedError, errors.DataLossError) as error:
                # The session has ended without an object, unless this one is ours.
                found, is_garbled = self._api.stat(self._url), type(error) is errors.DataLossError
                is_alike = found and (is_garbled or found.crc32c == addition.checksum)
                if found and found.size == addition.size and is_alike:
                    raise
                raise Transient(error, in_doubt=False) from error
            return True

        return self._api.retry.run(attempt)

    def _prepare(
        self, base: Stat | None, addition: Addition, resource: Resource, checksum: int
    ) -> Send:
        """Upload what can go ahead, and return the one conditional request that commits."""
        url = self._url
        sources = [base] if base and self._api.options.append_mode == "compose" else []
        if not sources:
            if base:
                addition = self._after_content(base, addition, checksum)
            if addition.size <= LARGEST_SINGLE_REQUEST:
                self._unstage()
                body = list(addition.pieces())
                return partial(self._mutations.upload_once, url, body, checksum, resource)
        sources.append(self._stage(addition, resource))
        return partial(
            self._mutations.compose_once,
            url,
            sources,
            self._consumes(base),
            resource,
            metageneration=base.details.get("metageneration") if base else None,
        )

    def _consumes(self, base: Stat | None) -> bool:
        return base is None or not self._api.options.append_keeps_generations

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
        self._parts.require_deletable()
        if addition.size <= LARGEST_SINGLE_REQUEST:
            staged = self._parts.upload(list(addition.pieces()))  # Outside the shared pools.
        else:
            upload = Upload(self._uploads, self._parts.new_name(), wanted, ABSENT)
            try:
                for piece in addition.pieces():
                    upload.write(piece)
            except BaseException:
                upload.discard()
                raise
            staged = verified(upload.finish(), addition.checksum)
        self._staged, self._staged_at = staged, time.monotonic()
        return staged

    def _unstage(self) -> None:
        self._staged = None
        self._parts.discard()

    def _is_cooled(self, base: Stat, staged: Stat) -> bool:
        """Whether the server put our temporary in another class than the one we asked for."""
        is_a_source = self._api.options.append_mode == "compose"
        return is_a_source and _class_of(staged) != _class_of(base)

    def _warm(self, base: Stat) -> None:
        """Autoclass composes only STANDARD objects, and a rewrite makes a cooled one that again."""
        resource = ledger_of(base).stamp(inheritable(base.details))
        del resource["storageClass"]
        send = partial(self._mutations.rewrite_once, base, self._url, resource, tokens={})
        warmed = self._commit(send, lambda _: False)
        if warmed and _class_of(warmed) == _class_of(base):
            cause = f"no temporary can be made in its storage class, {_class_of(base)}"
            raise errors.FailedPreconditionError(self._url, cause)
        if warmed and self._consumes(base):
            self._mutations.delete(self._url, base.version, for_good=True)

    def _has_landed(self, attempted: Ledger, addition: Addition, found: Stat | None) -> bool:
        """After a lost reply: by the ledger, or failing that by whether our temporary is left."""
        ledger = ledger_of(found) if found else None
        if ledger and ledger.lineage == attempted.lineage:
            if ledger.writers.get(self._writer) == attempted.commit or not self.base:
                return True
            if ledger.floor < attempted.commit:
                return False
        if _version(found) == _version(self.base) != ABSENT or not addition.size:
            return False
        if self._staged and self._consumes(self.base):
            workers.sleep(_SECONDS_FOR_SOURCES_TO_GO)
            if not self._api.stat(self._staged.url):
                raise _LandedElsewhere
            if self._compose_deletes_sources():
                return False
        raise errors.AbortedError(
            self._url,
            "an append's reply was lost, and the object has changed too much since to tell "
            "whether it landed; it was not sent again",
        )

    def _compose_deletes_sources(self) -> bool:
        """Some emulators ignore the request to."""
        if self._mutations.deletes_sources is None:
            name = self._parts.new_name()
            trial = Parts(self._mutations, name, {})
            trial.join([trial.upload([])], ABSENT, consume=True)
        return bool(self._mutations.deletes_sources)


def _version(stat: Stat | None) -> str:
    return stat.version if stat else ABSENT


def _class_of(stat: Stat) -> str:
    return str(stat.details.get("storageClass", ""))


def _merged(resource: Resource, fields: Resource) -> Resource:
    metadata = resource.get("metadata", {}) | fields.get("metadata", {})
    return {"contentType": DEFAULT_CONTENT_TYPE} | resource | fields | {"metadata": metadata}


def _is_set(fields: Resource, stat: Stat) -> bool:
    present = inheritable(stat.details)
    return _merged(present, fields) == _merged(present, {})

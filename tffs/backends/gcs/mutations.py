"""Calls that change objects, each made safe to retry."""

import json
import os
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial

from cachetools import LRUCache

from tffs import errors
from tffs.backends.gcs.api import Api, Query, bucket_path, object_path, quoted_name
from tffs.backends.gcs.ledger import Ledger, ledger_of, new_id
from tffs.backends.gcs.resources import (
    DEFAULT_CONTENT_TYPE,
    Resource,
    describe,
    encode_checksum,
    inheritable,
    timestamp,
)
from tffs.core import paths
from tffs.core.backend import ABSENT, version_mismatch
from tffs.core.checksums import combine, crc32c
from tffs.core.stat import Stat
from tffs.net.retry import Transient
from tffs.net.transport import Body
from tffs.runtime.fork import PerProcess
from tffs.runtime.workers import run_each

# The server is silent while it composes or rewrites, for up to 30 s.
_SLOW_CALL_PATIENCE = 6
_CLEANUP_SECONDS = 2.0
_CLEANUP_WAIT = 0.5


def checksum_of(body: Body) -> int:
    checksum = 0
    for piece in body:
        checksum = crc32c(piece, checksum)
    return checksum


def joined_checksum(sources: Iterable[Stat]) -> int:
    checksum = 0
    for source in sources:
        checksum = combine(checksum, source.crc32c or 0, source.size)
    return checksum


def verified(stat: Stat, checksum: int | None) -> Stat:
    if None not in (stat.crc32c, checksum) and stat.crc32c != checksum:
        raise errors.DataLossError(stat.url, "the server stored other bytes than were sent")
    return stat


class Mutations(PerProcess):
    """The `*_once` methods make a single attempt; `publish` retries one without harm."""

    def __init__(self, api: Api, on_change: Callable[[str], None]) -> None:
        self.api, self.on_change = api, on_change
        self._deletes_sources: bool | None = None
        super().__init__()

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._last_written: LRUCache[str, str] = LRUCache(1024)

    def publish(
        self,
        url: str,
        if_version: str | None,
        send: Callable[[str | None], Stat],
        is_ours: Callable[[Stat], bool],
    ) -> Stat:
        """Call `send(generation condition)` until the write is known to have landed, or not to.

        After an attempt that may have landed, look first, and resend only over what was there.
        """
        began, condition, in_doubt = time.time(), if_version, False
        with self._lock:
            our_last = self._last_written.get(url)

        def attempt() -> Stat:
            nonlocal condition, in_doubt
            if in_doubt:
                found = self._look(url)
                if found and is_ours(found):
                    return found
                if condition is None:
                    if found and found.version != our_last and self._is_newer(found, began):
                        raise _overtaken(url)
                    condition = found.version if found else ABSENT
            try:
                return send(condition)
            except Transient as failure:
                in_doubt |= failure.in_doubt
                raise
            except (errors.FailedPreconditionError, errors.NotFoundError) as error:
                # An earlier attempt may have landed late, after we looked.
                if in_doubt and (found := self._look(url)) and is_ours(found):
                    return found
                if condition is None or not is_lost_race(error):
                    raise
                refusal = (
                    _overtaken(url) if if_version is None else version_mismatch(url, condition)
                )
                raise refusal from error

        try:
            stat = self.api.retry.run(attempt)
        finally:
            self.on_change(url)
        if not paths.is_temporary(url):
            with self._lock:
                self._last_written[url] = stat.version
        return stat

    def _look(self, url: str) -> Stat | None:
        try:
            return self.api.stat_once(url)
        except errors.PermissionDeniedError:  # Who may only create can still resend over nothing.
            return None

    def _is_newer(self, found: Stat, began: float) -> bool:
        return timestamp(found.details.get("timeCreated")) > self.api.server_time(began)

    def publish_new(
        self,
        url: str,
        if_version: str | None,
        resource: Resource,
        size: int,
        checksum: int | None,
        send: Callable[[Resource, str | None], Stat],
    ) -> Stat:
        """Publish under a new lineage, by which the write can be recognised."""
        lineage = new_id()
        stamped = Ledger(lineage, size, checksum).stamp(resource)
        stat = self.publish(
            url, if_version, partial(send, stamped), lambda it: ledger_of(it).lineage == lineage
        )
        return stat if ledger_of(stat).commit else verified(stat, checksum)

    def upload(self, url: str, body: Body, resource: Resource, if_version: str | None) -> Stat:
        checksum, size = checksum_of(body), sum(map(len, body))
        send = partial(self.upload_once, url, body, checksum)
        return self.publish_new(url, if_version, resource, size, checksum, send)

    def upload_once(
        self, url: str, body: Body, checksum: int, resource: Resource, condition: str | None
    ) -> Stat:
        """The server refuses bytes that do not match `checksum`."""
        name = paths.split_gcs(url)[1]
        quoted_name(url)
        document = resource | {"name": name, "crc32c": encode_checksum(checksum)}
        query = {
            "uploadType": "multipart",
            "ifGenerationMatch": condition,
            "kmsKeyName": document.pop("kmsKeyName", None),
        }
        boundary = os.urandom(16).hex()
        opening = (
            f"--{boundary}\r\nContent-Type: application/json; charset=UTF-8\r\n\r\n"
            f"{json.dumps(document)}\r\n--{boundary}\r\n"
            f"Content-Type: {document.get('contentType', DEFAULT_CONTENT_TYPE)}\r\n\r\n"
        )
        self.api.counters.add("bytes_written", sum(map(len, body)))
        reply = self.api.call(
            url,
            "POST",
            f"/upload{bucket_path(url)}/o",
            query,
            headers={"Content-Type": f"multipart/related; boundary={boundary}"},
            body=[opening.encode(), *body, f"\r\n--{boundary}--\r\n".encode()],
        )
        return describe(url, reply)

    def compose_once(
        self,
        url: str,
        sources: Sequence[Stat],
        delete_sources: bool,
        resource: Resource,
        condition: str | None,
        metageneration: str | None = None,
    ) -> Stat:
        destination = dict(resource)
        query = {
            "ifGenerationMatch": condition,
            "ifMetagenerationMatch": metageneration,
            "kmsKeyName": destination.pop("kmsKeyName", None),
        }
        document: Resource = {
            "destination": {"contentType": DEFAULT_CONTENT_TYPE} | destination,
            "sourceObjects": [
                {"name": paths.split_gcs(source.url)[1], "generation": source.version}
                for source in sources
            ],
        }
        if delete_sources:  # Otherwise soft delete would keep and bill them for a week.
            document["deleteSourceObjects"] = True
        reply = self._slow_call(url, f"{object_path(url)}/compose", query, document)
        return describe(url, reply)

    def _slow_call(self, url: str, path: str, query: Query, document: Resource) -> Resource:
        patience = _SLOW_CALL_PATIENCE * self.api.options.idle_timeout
        return self.api.call(url, "POST", path, query, document=document, patience=patience)

    def copy(self, source: Stat, url: str, if_version: str | None) -> Stat:
        path = f"{object_path(source.url)}/rewriteTo{object_path(url).removeprefix('/storage/v1')}"
        token: tuple[str | None, str | None] = (None, None)

        def send(resource: Resource, condition: str | None) -> Stat:
            nonlocal token
            query = {"sourceGeneration": source.version, "ifGenerationMatch": condition}
            while True:
                # A token is good only with the parameters that it began with.
                resume = token[1] if token[0] == condition else None
                reply = self._slow_call(url, path, query | {"rewriteToken": resume}, resource)
                if reply.get("done"):
                    return describe(url, reply.get("resource"))
                if not reply.get("rewriteToken"):
                    raise errors.DataLossError(url, "the server neither copied it nor goes on")
                token = (condition, reply["rewriteToken"])

        # The target's bucket chooses the class and key, as for any new object.
        kept = inheritable(source.details)
        resource = {name: kept[name] for name in kept.keys() - {"storageClass", "kmsKeyName"}}
        return self.publish_new(url, if_version, resource, source.size, source.crc32c, send)

    def move(self, source: Stat, url: str, if_version: str | None) -> Stat:
        """Rename atomically within a bucket."""
        path = f"{object_path(source.url)}/moveTo/o/{quoted_name(url)}"

        def send(condition: str | None) -> Stat:
            reply = self.api.call(url, "POST", path, {"ifGenerationMatch": condition} | pinned)
            return describe(url, reply)

        def is_ours(found: Stat) -> bool:
            same = (found.size, found.crc32c) == (source.size, source.crc32c)
            left = self.api.stat_once(source.url) if same else source
            return left is None or left.version != source.version

        pinned = {"ifSourceGenerationMatch": source.version}
        try:
            return self.publish(url, if_version, send, is_ours)
        finally:
            self.on_change(source.url)

    def delete(self, url: str, generation: str | None, timeout: float | None = None) -> bool:
        """Delete the live object if it is at `generation`. False if it was not, or seemed not."""
        query = {"ifGenerationMatch": generation}
        try:
            self.api.retry.run(
                lambda: self.api.call(url, "DELETE", object_path(url), query, patience=timeout),
                timeout,
            )
        except (errors.NotFoundError, errors.FailedPreconditionError) as error:
            if not (isinstance(error, errors.NotFoundError) or is_lost_race(error)):
                raise
            return False
        finally:
            self.on_change(url)
        return True

    def confirm_consumed(self, temporaries: Sequence[str]) -> None:
        """After a compose with `deleteSourceObjects`, which some emulators silently ignore."""
        with suppress(errors.StatusError):
            if self._deletes_sources is None:
                self._deletes_sources = not self.delete(temporaries[0], None, _CLEANUP_SECONDS)
            if not self._deletes_sources:
                self.discard(temporaries)

    def discard(
        self, temporaries: Sequence[str], first: Callable[[], object] | None = None
    ) -> None:
        """Try to delete temporaries, holding the caller up briefly. `tffs gc` gets the rest."""

        def clean_up() -> None:
            with suppress(errors.StatusError, Transient):
                if first:
                    first()
                run_each(lambda url: self.delete(url, None, _CLEANUP_SECONDS), temporaries)

        if temporaries or first:
            # In a thread, so that neither Ctrl-C nor a cancelled batch waits on a dead network.
            thread = threading.Thread(target=clean_up, name="tffs-cleanup", daemon=False)
            try:
                thread.start()
            except RuntimeError:  # The interpreter is exiting.
                return
            thread.join(_CLEANUP_WAIT)


def is_lost_race(error: errors.StatusError) -> bool:
    """An organization policy's refusal and an unknown host share the status, and are no race."""
    cause = str(error.strerror)
    return cause.endswith("(HTTP 412)") and "constraint" not in cause.lower()


def _overtaken(url: str) -> errors.AbortedError:
    return errors.AbortedError(
        url,
        "another client wrote it while our write's reply was lost; theirs was kept. "
        "Write again to replace it",
    )

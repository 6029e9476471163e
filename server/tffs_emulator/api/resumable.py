"""Resumable uploads.

Each chunk is received into a file of its own and joins the session only when it is whole, so a
stalled request never blocks the one that retries it.
"""

import asyncio
import dataclasses
import hashlib
import re
from dataclasses import dataclass
from urllib.parse import quote, urlencode

from tffs_emulator.api import intake
from tffs_emulator.api.messages import Chunks, Reply, Request
from tffs_emulator.api.objects import describe_for
from tffs_emulator.api.uploads import upload_target
from tffs_emulator.api.xml_objects import header_target, written_headers
from tffs_emulator.errors import ApiError, invalid, quoted
from tffs_emulator.store.blobs import Content, Data, size_of
from tffs_emulator.store.checksums import Claim, combine_crcs, encode_digest, verify
from tffs_emulator.store.conditions import UNCONDITIONAL
from tffs_emulator.store.objects import StoredObject, Target
from tffs_emulator.store.rules import check_object_size, new_object_fields
from tffs_emulator.store.sessions import Session
from tffs_emulator.values import parse_int

QUANTUM = 256 * 1024
_KIND = "resumable"
_CONTENT_RANGE = re.compile(r"bytes (?:\*|(\d{1,19})-(\d{1,19}|\*|-1))/(\d{1,19}|\*)", re.ASCII)


@dataclass(frozen=True, slots=True)
class _Chunk:
    """What a request says it carries. Without `stop`, its body runs to the object's end."""

    start: int
    stop: int | None
    total: int | None

    @property
    def is_final(self) -> bool:
        return self.stop is None or self.stop == self.total


async def start_upload(request: Request) -> Reply:
    resource = await request.json()
    target = upload_target(request, resource, request.header("X-Upload-Content-Type"))
    total = parse_int(request.headers.get("X-Upload-Content-Length"), "X-Upload-Content-Length")
    check_object_size(total or 0)
    path = f"/upload/storage/v1/b/{request.bucket}/o"
    return Reply(
        200, _open_session(request, target, total, intake.resource_claims(request, resource), path)
    )


async def start_xml_upload(request: Request) -> Reply:
    """The start that a signed URL allows: a POST with `x-goog-resumable: start`."""
    # An external URL never has the bucket in its host name, as the request's may.
    is_external = request.controls.external_url
    path = f"/{request.bucket}/{quote(request.name)}" if is_external else request.path
    claims = intake.header_claims(request)
    return Reply(201, _open_session(request, header_target(request), None, claims, path))


def _open_session(
    request: Request, target: Target, total: int | None, claims: list[Claim], path: str
) -> dict[str, str]:
    request.store.objects.check_target(target)
    if request.has_quirk("early_conditions"):
        target = dataclasses.replace(target, conditions=UNCONDITIONAL)
    session = request.store.sessions.start(_KIND, target, total=total, claims=claims, crc=0)
    query = urlencode(request.query | {"upload_id": session.id})
    return {"Location": f"{request.origin}{path}?{query}", "X-GUploader-UploadID": session.id}


def bytes_received(request: Request) -> int:
    session = _session(request)
    result = session.state.get("result")
    return int(result["size"]) if result else size_of(session.content)


async def cancel_upload(request: Request) -> Reply:
    session = _session(request)
    request.identify(session.target.name)
    if "result" in session.state:
        return _progress(request, session)
    _end(request, session, refusal=[410, "The upload was cancelled.", "gone"])
    return Reply(204 if request.is_xml else 499)


async def upload_chunk(request: Request) -> Reply:
    session = _session(request)
    request.identify(session.target.name)
    if "result" in session.state:
        return _progress(request, session)
    stored = size_of(session.content)
    chunk = _parse_chunk(request, session, stored)
    if chunk.start > stored:
        return _gap_reply(chunk.start, stored)
    target = _with_header_metadata(request, session.target)
    claims = [tuple(pair) for pair in session.state["claims"]] + intake.header_claims(request)
    if chunk.start == chunk.stop:
        if await anext(request.body, b""):
            raise invalid("The Content-Range names no bytes, but the request has a body.")
        if chunk.total != stored:
            return _progress(request, _session(request))
        return await _finish(request, target, claims)

    keep_until = _storable_end(request, chunk, stored)
    running = request.store.sessions.running_md5s
    md5 = running[session.id].copy() if session.id in running else None
    with request.store.blobs.draft(md5 if stored else intake.new_md5(request, claims)) as draft:
        body = intake.over_network(request, request.body)
        data = await intake.receive(_new_bytes(body, chunk, stored, keep_until), draft)
        session = _session(request)
        if "result" in session.state or size_of(session.content) != stored:
            return _progress(request, session)  # A retry overtook this request.
        if chunk.stop is None and chunk.total not in (None, stored + data.size):
            raise invalid("The size of the upload differs from the size declared for it.")
        with request.store.blobs.joined([session.content, data.content]) as session.content:
            session.state["crc"] = combine_crcs(session.state["crc"], data.crc, data.size)
            session.state["total"] = chunk.total
            request.store.sessions.save(session)
        if draft.md5:
            running[session.id] = draft.md5
        else:
            running.pop(session.id, None)
    if chunk.is_final and keep_until == chunk.stop:
        return await _finish(request, target, claims)
    return _progress(request, session)


def _session(request: Request) -> Session:
    session = request.store.sessions.find(_KIND, request.query["upload_id"])
    is_forgotten = session and "result" in session.state and request.has_quirk("forget_sessions")
    if not session or session.target.bucket != request.bucket or is_forgotten:
        raise ApiError(404, "No such upload session.")
    request.record.name = session.target.name
    if "refusal" in session.state:
        status, message, reason = session.state["refusal"]
        raise ApiError(status, message, reason=reason)
    return session


def _parse_chunk(request: Request, session: Session, stored: int) -> _Chunk:
    declared = session.state["total"]
    header = request.header("Content-Range")
    found = _CONTENT_RANGE.fullmatch(header or "bytes 0-*/*")
    if not found:
        raise invalid(f"Failed to parse the Content-Range header {quoted(header)}.")
    first, last, size = found.groups()
    total = declared if size == "*" else int(size)
    if declared not in (None, total) or (total is not None and total < stored):
        raise invalid("The size in the Content-Range contradicts what was sent before.")
    if first is None:
        # "bytes */*" only asks, even if a declared size has been reached.
        return _Chunk(stored, stored, None if size == "*" else total)
    start, stop = int(first), None if last == "*" else int(last) + 1
    check_object_size(max(total or 0, stop or 0))
    if stop is not None and (stop < start or (total is not None and stop > total)):
        raise invalid(f"The Content-Range {quoted(header)} is not a range of the object.")
    return _Chunk(start, stop, total)


def _gap_reply(start: int, stored: int) -> Reply:
    """GCS answers this mistake with a status that invites a retry, though none can help."""
    text = (
        "Invalid request. According to the Content-Range header, the upload offset is "
        f"{start} byte(s), which exceeds already uploaded size of {stored} byte(s)."
    )
    return Reply(503, {"Content-Type": "text/plain; charset=utf-8"}, text.encode())


def _storable_end(request: Request, chunk: _Chunk, stored: int) -> int | None:
    """The offset up to which this request's bytes are kept; None for all of them."""
    if chunk.stop is None:
        return None
    end = chunk.stop
    if not chunk.is_final:
        if chunk.stop - chunk.start < QUANTUM:
            raise invalid(
                "Invalid request. The number of bytes uploaded is required to be equal or "
                f"greater than {QUANTUM}, except for the final request. The received request "
                f"contained {chunk.stop - chunk.start} bytes."
            )
        end -= end % QUANTUM
    if end > stored and request.fault("short_ack"):
        return stored + (end - stored) // 2 // QUANTUM * QUANTUM
    return end


async def _new_bytes(body: Chunks, chunk: _Chunk, stored: int, keep_until: int | None) -> Chunks:
    position = chunk.start
    async for piece in body:
        first = max(stored - position, 0)
        last = None if keep_until is None else max(keep_until - position, 0)
        position += len(piece)
        if chunk.stop is not None and position > chunk.stop:
            break
        yield memoryview(piece)[first:last]
    if position < stored if chunk.stop is None else position != chunk.stop:
        raise invalid("The length of the body does not match the Content-Range header.")


def _with_header_metadata(request: Request, target: Target) -> Target:
    metadata = target.fields.get("metadata", {}) | intake.header_metadata(request)
    fields = new_object_fields(target.fields | {"metadata": metadata})
    return dataclasses.replace(target, fields=fields)


async def _finish(request: Request, target: Target, claims: list[Claim]) -> Reply:
    store = request.store
    session = _session(request)
    if "result" in session.state:
        return _progress(request, session)  # A retry overtook this request.
    md5 = None
    if running := store.sessions.running_md5s.get(session.id):
        md5 = encode_digest(running.digest())
    elif intake.wants_md5(request, claims):
        md5 = await _compute_md5(request, session.content)
        stored = session.content
        session = _session(request)
        if "result" in session.state or session.content != stored:
            return _progress(request, session)
    data = Data(session.content, session.state["crc"], md5)
    try:
        verify(claims, data.crc, data.md5)
        with store.database.transaction():
            written = store.objects.write(target, data)
            _end(request, session, result=written.resource)
    except ApiError as error:
        # Only a rate limit passes with time.
        if error.status != 429:
            _end(request, session, refusal=[error.status, error.message, error.reason])
        raise
    return _progress(request, session)


async def _compute_md5(request: Request, content: Content) -> str:
    md5 = hashlib.md5(usedforsecurity=False)
    with request.store.blobs.pinned(content):
        for piece in request.store.blobs.chunks(content, 0, size_of(content)):
            md5.update(piece)
            await asyncio.sleep(0)
    return encode_digest(md5.digest())


def _end(request: Request, session: Session, **outcome: object) -> None:
    """Drop the session's bytes, and keep the answer that any later request gets."""
    session.state |= outcome
    session.content = ()
    request.store.sessions.save(session)
    request.store.sessions.running_md5s.pop(session.id, None)


def _progress(request: Request, session: Session) -> Reply:
    if result := session.state.get("result"):
        if request.is_xml:
            return Reply(200, written_headers(StoredObject(result, ())))
        return request.reply(describe_for(request, result))
    stored = size_of(session.content)
    headers = {"Range": f"bytes=0-{stored - 1}"} if stored else {}
    if request.header("X-GUploader-No-308") == "yes":
        return Reply(200, headers | {"X-Http-Status-Code-Override": "308"})
    return Reply(308, headers)

"""Batches: several JSON calls in one request."""

import re
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from http.client import responses
from urllib.parse import urlencode

from multidict import CIMultiDict

from tffs_emulator.api.messages import Reply, Request, as_chunks
from tffs_emulator.api.mime import MultipartReader, parse_headers
from tffs_emulator.errors import invalid
from tffs_emulator.request_log import RequestRecord
from tffs_emulator.store.rules import CONTROL_CHARACTER

_MAX_CALLS = 100
_MAX_BYTES = 10 << 20
_MAX_HEAD_BYTES = 32 * 1024
_BLANK_LINE = re.compile(rb"\r?\n\r?\n")
_REQUEST_LINE = re.compile(rb"([A-Z]+) ([!-~]+)(?: HTTP/1\.[01])?")


async def run_batch(request: Request, answer: Callable[[Request], Awaitable[Reply]]) -> Reply:
    # Every part is parsed before any runs, so that a malformed batch changes nothing.
    calls = await _parse(request)
    boundary = f"batch_{secrets.token_hex(16)}"
    pieces = []
    for content_id, call in calls:
        reply = await answer(call)
        assert isinstance(reply.body, bytes)
        lines = [f"--{boundary}", "Content-Type: application/http"]
        if content_id:
            lines.append(f"Content-ID: <response-{content_id}>")
        lines += ["", f"HTTP/1.1 {reply.status} {responses.get(reply.status, 'Error')}"]
        lines += [f"{name}: {value}" for name, value in reply.headers.items()]
        lines += [f"Content-Length: {len(reply.body)}", "", ""]
        pieces += ["\r\n".join(lines).encode(), reply.body, b"\r\n"]
    pieces.append(f"--{boundary}--\r\n".encode())
    return Reply(200, {"Content-Type": f"multipart/mixed; boundary={boundary}"}, b"".join(pieces))


async def _parse(request: Request) -> list[tuple[str, Request]]:
    body = await request.read(_MAX_BYTES)
    reader = MultipartReader(request.header("Content-Type"), _in_steps(body))
    calls: list[tuple[str, Request]] = []
    while (headers := await reader.next_part()) is not None:
        if len(calls) == _MAX_CALLS:
            raise invalid(f"A batch holds at most {_MAX_CALLS} calls.")
        content_id = headers.get("Content-ID", "").strip("<>")
        if CONTROL_CHARACTER.search(content_id):
            raise invalid("A Content-ID in the batch has a control character.")
        calls.append((content_id, _parse_call(request, await reader.read(_MAX_BYTES))))
    if not calls:
        raise invalid("The batch holds no calls.")
    return calls


async def _in_steps(body: bytes) -> AsyncIterator[bytes]:
    # The reader copies what is left of its chunk at every line.
    for start in range(0, len(body), _MAX_HEAD_BYTES):
        yield body[start : start + _MAX_HEAD_BYTES]


def _parse_call(outer: Request, part: bytes) -> Request:
    head, *body = _BLANK_LINE.split(part.lstrip(), maxsplit=1)
    if len(head) > _MAX_HEAD_BYTES:
        raise invalid("A call in the batch has too many bytes of headers.")
    first_line, *lines = head.rstrip().splitlines() or [b""]
    found = _REQUEST_LINE.fullmatch(first_line)
    if not found:
        raise invalid("A part of the batch is not an HTTP request.")
    headers = CIMultiDict(
        (name, value)
        for name, value in outer.headers.items()
        if not name.lower().startswith("content-")
    )
    headers.update(parse_headers(lines))
    method = found[1].decode()
    path, _, query = found[2].decode().partition("?")
    # Of two values for a parameter the last counts, so the part's own wins.
    target = f"{path}?{urlencode(outer.query)}&{query}"
    return Request(
        outer.store,
        outer.controls,
        RequestRecord(method),
        method,
        target,
        headers,
        outer.origin,
        as_chunks(b"".join(body)),
    )

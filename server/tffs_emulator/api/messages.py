"""The request that a handler gets and the reply that it gives, apart from any socket."""

import json
import re
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, unquote

from multidict import CIMultiDict

from tffs_emulator.api.fields import Selector, select
from tffs_emulator.controls import Controls
from tffs_emulator.errors import ApiError, invalid
from tffs_emulator.faults import Fault
from tffs_emulator.quirks import Quirk
from tffs_emulator.request_log import RequestRecord
from tffs_emulator.store import Store
from tffs_emulator.store.blobs import Content
from tffs_emulator.store.conditions import Conditions
from tffs_emulator.values import Json, parse_bool, parse_int, parse_json

MAX_DOCUMENT_BYTES = 1 << 20
JSON_TYPE = "application/json; charset=UTF-8"
OCTETS = "application/octet-stream"

Chunks = AsyncIterator[bytes | memoryview]

_ORIGIN = re.compile(r"\Ahttps?://[^/?]*")


class Hangup(Exception):
    """End the connection without a reply: at once, or when the client gives up."""

    def __init__(self, *, stall: bool = False) -> None:
        self.stall = stall


@dataclass(frozen=True, slots=True)
class Slice:
    """A reply body of stored bytes."""

    content: Content
    start: int
    stop: int


@dataclass(frozen=True, slots=True)
class Stream:
    """A reply body of unknown length, made from `content` as it is sent."""

    content: Content
    chunks: Iterator[bytes]


@dataclass(slots=True)
class Reply:
    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)
    body: bytes | Slice | Stream = b""


@dataclass(slots=True)
class Request:
    store: Store
    controls: Controls
    record: RequestRecord
    method: str
    target: str
    headers: CIMultiDict[str]
    origin: str  # how this client reaches the emulator, for links in replies
    body: AsyncIterator[bytes]
    path: str = ""
    query: dict[str, str] = field(default_factory=dict)
    # The rest is set by routing.
    is_xml: bool = False
    bucket: str = ""
    name: str = ""  # of a copy or move: the destination
    source_bucket: str = ""
    source_name: str = ""
    collection: str = ""  # "acl" or "defaultObjectAcl"
    item: str = ""  # the last segment of a path such as /operations/ID
    selector: Selector | None = None

    def parse_target(self) -> None:
        self.path, _, query = _ORIGIN.sub("", self.target).partition("?")
        try:
            self.target.encode()
            self.query = dict(parse_qsl(query, keep_blank_values=True, errors="strict"))
        except UnicodeError as error:
            raise invalid("The URL is not valid UTF-8.") from error

    def header(self, name: str) -> str:
        """All values of a header, joined by commas; empty if it is absent."""
        value = ",".join(self.headers.getall(name, ()))
        try:
            value.encode()
        except UnicodeError as error:
            raise invalid("A header is not valid UTF-8.") from error
        return value

    def values(self, parameter: str) -> list[str]:
        """All values of a parameter that may be repeated."""
        pairs = parse_qsl(self.target.partition("?")[2])
        return [value for key, value in pairs if key == parameter]

    def number(self, parameter: str) -> int | None:
        return parse_int(self.query.get(parameter), parameter)

    def switch(self, parameter: str) -> bool:
        return parse_bool(self.query.get(parameter), parameter)

    def conditions(self, prefix: str = "if") -> Conditions:
        return Conditions.from_query(self.query, prefix)

    @property
    def content_length(self) -> int | None:
        return parse_int(self.headers.get("Content-Length"), "Content-Length")

    @property
    def wants_acls(self) -> bool:
        return self.query.get("projection") == "full"

    def has_quirk(self, quirk: Quirk) -> bool:
        return quirk in self.controls.quirks

    def fault(self, *kinds: str, span: range | None = None) -> Fault | None:
        """Fire the injected fault of these kinds that is due on this request, if any."""
        if not self.record.call:
            return None
        return self.controls.faults.take(kinds, self.record.call, self.name, span)

    def identify(self, name: str) -> None:
        """Settle which object is meant, and raise the error status injected for it, if any."""
        self.name = self.record.name = name
        if fault := self.fault("status"):
            raise ApiError(fault.status, f"The emulator injected a {fault.status} error.")

    async def read(self, limit: int = MAX_DOCUMENT_BYTES) -> bytes:
        if (self.content_length or 0) > limit:
            raise too_large(limit)
        return await read_all(self.body, limit)

    async def json(self) -> Json:
        return parse_json(await self.read())

    def reply(self, document: Json) -> Reply:
        """A JSON reply, cut down to the `fields` asked for."""
        return json_reply(select(document, self.selector) if self.selector else document)


def json_reply(document: object, status: int = 200) -> Reply:
    return Reply(status, {"Content-Type": JSON_TYPE}, json.dumps(document).encode())


def decode_segment(text: str) -> str:
    try:
        return unquote(text, errors="strict")
    except UnicodeError as error:
        raise invalid("The URL is not valid UTF-8.") from error


async def read_all(chunks: Chunks, limit: int) -> bytes:
    body = bytearray()
    async for chunk in chunks:
        body += chunk
        if len(body) > limit:
            raise too_large(limit)
    return bytes(body)


async def as_chunks(body: bytes) -> AsyncIterator[bytes]:
    yield body


def too_large(limit: int) -> ApiError:
    return ApiError(413, f"The request's body is over the limit of {limit} bytes.")

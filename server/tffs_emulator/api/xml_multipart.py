"""The XML API's multipart uploads."""

import base64
from xml.etree.ElementTree import Element

from tffs_emulator.api import intake
from tffs_emulator.api.downloads import hash_header
from tffs_emulator.api.messages import Reply, Request
from tffs_emulator.api.xml_documents import parse_xml, xml_etag, xml_reply
from tffs_emulator.api.xml_objects import (
    header_conditions,
    header_target,
    refuse_aws_chunks,
    written_headers,
)
from tffs_emulator.errors import ApiError, invalid
from tffs_emulator.store.blobs import Data, size_of
from tffs_emulator.store.checksums import combine_crcs, encode_crc, verify
from tffs_emulator.store.conditions import UNCONDITIONAL
from tffs_emulator.store.sessions import Session
from tffs_emulator.values import parse_int

_MAX_PARTS = 10_000
_MIN_PART_BYTES = 5 << 20
_MAX_PART_BYTES = 5 << 30
_MAX_MANIFEST_BYTES = 4 << 20


async def start_upload(request: Request) -> Reply:
    _refuse_conditions(request)
    session = request.store.sessions.start("multipart", header_target(request))
    elements = [("Bucket", request.bucket), ("Key", request.name), ("UploadId", session.id)]
    return xml_reply("InitiateMultipartUploadResult", elements)


async def upload_part(request: Request) -> Reply:
    refuse_aws_chunks(request)
    _session(request)
    number = request.number("partNumber") or 0
    if not 1 <= number <= _MAX_PARTS:
        raise invalid(f"partNumber must be from 1 to {_MAX_PARTS}.")
    _check_part_size(request.content_length or 0)
    claims = intake.header_claims(request)
    with request.store.blobs.draft(intake.new_md5(request, claims)) as draft:
        data = await intake.receive(intake.over_network(request, request.body), draft)
        _check_part_size(data.size)
        verify(claims, data.crc, data.md5)
        session = _session(request)  # It may have ended meanwhile.
        etag = base64.b64decode(data.md5).hex() if data.md5 else draft.name
        state = {"kind": "part", "crc": data.crc, "etag": etag}
        request.store.sessions.save(
            Session(session.id, session.started, state, data.content, number)
        )
    hashes = hash_header(encode_crc(data.crc), data.md5)
    return Reply(200, {"ETag": f'"{etag}"', "x-goog-hash": hashes})


async def complete_upload(request: Request) -> Reply:
    _refuse_conditions(request)
    manifest = parse_xml(await request.read(_MAX_MANIFEST_BYTES), "CompleteMultipartUpload")
    store = request.store
    session = _session(request)
    parts = _listed_parts(request, session, manifest)
    crc = 0
    for part in parts:
        crc = combine_crcs(crc, part.state["crc"], size_of(part.content))
    contents = [part.content for part in parts]
    with store.blobs.joined(contents) as content, store.database.transaction():
        written = store.objects.write(session.target, Data(content, crc))
        store.sessions.delete(session.id)
    elements = [
        ("Bucket", request.bucket),
        ("Key", request.name),
        ("ETag", xml_etag(written.resource)),
    ]
    return xml_reply("CompleteMultipartUploadResult", elements, written_headers(written))


async def abort_upload(request: Request) -> Reply:
    request.store.sessions.delete(_session(request).id)
    return Reply(204)


def _session(request: Request) -> Session:
    session = request.store.sessions.find("multipart", request.query["uploadId"])
    if not session or (session.target.bucket, session.target.name) != (
        request.bucket,
        request.name,
    ):
        raise ApiError(404, "The requested upload was not found.", code="NoSuchUpload")
    return session


def _listed_parts(request: Request, session: Session, manifest: Element) -> list[Session]:
    parts: list[Session] = []
    for entry in manifest.iterfind("{*}Part"):
        number = parse_int(entry.findtext("{*}PartNumber", "").strip(), "PartNumber") or 0
        if parts and number <= parts[-1].part:
            raise invalid("The parts must be in ascending order.", code="InvalidPartOrder")
        part = request.store.sessions.find("part", session.id, number)
        if not part or part.state["etag"] != entry.findtext("{*}ETag", "").strip().strip('"'):
            raise invalid(f"Part {number} was not uploaded with that ETag.", code="InvalidPart")
        parts.append(part)
    if not parts:
        raise invalid("The upload must have at least one part.", code="MalformedXML")
    if any(size_of(part.content) < _MIN_PART_BYTES for part in parts[:-1]):
        raise invalid("Every part but the last must have at least 5 MiB.", code="EntityTooSmall")
    return parts


def _check_part_size(size: int) -> None:
    if size > _MAX_PART_BYTES:
        raise invalid("A part can have at most 5 GiB.", code="EntityTooLarge")


def _refuse_conditions(request: Request) -> None:
    if header_conditions(request) != UNCONDITIONAL:
        raise invalid("Multipart uploads do not take preconditions.", code="NotImplemented")

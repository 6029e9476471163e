"""Uploads from an HTML form. The policy's conditions are enforced; its signature is not checked."""

import base64
import dataclasses
from collections.abc import AsyncIterator
from datetime import UTC, datetime
from urllib.parse import quote, urlencode

from aiohttp.multipart import content_disposition_filename, parse_content_disposition
from multidict import CIMultiDict

from tffs_emulator.api import intake
from tffs_emulator.api.messages import Chunks, Reply, Request
from tffs_emulator.api.mime import MultipartReader
from tffs_emulator.api.xml_documents import xml_etag, xml_reply
from tffs_emulator.api.xml_objects import header_target, written_headers
from tffs_emulator.errors import ApiError, invalid, quoted
from tffs_emulator.store.checksums import verify
from tffs_emulator.store.objects import StoredObject
from tffs_emulator.store.rules import CONTROL_CHARACTER, MAX_OBJECT_SIZE
from tffs_emulator.values import expect, parse_int, parse_json, parse_time

_MAX_FIELDS = 200
_MAX_FIELD_BYTES = 16 * 1024


async def upload_form(request: Request) -> Reply:
    reader = MultipartReader(request.header("Content-Type"), request.body)
    fields, filename, file_type = await _read_fields(reader)
    request.identify(fields.get("key", "").replace("${filename}", filename))
    sizes = _enforce_policy(fields, request.bucket)
    if CONTROL_CHARACTER.search(fields.get("success_action_redirect", "")):
        raise invalid("success_action_redirect is not a valid URL.")
    # A form's fields are named like the headers of a PUT.
    headers = fields.copy()
    headers.setdefault("Content-Type", file_type)
    headers.setdefault("x-goog-acl", fields.get("acl", ""))
    described = dataclasses.replace(request, headers=headers)
    target, claims = header_target(described), intake.header_claims(described)
    with request.store.blobs.draft(intake.new_md5(request, claims)) as draft:
        body = _within(intake.over_network(request, reader.data()), sizes)
        data = await intake.receive(body, draft)
        while await reader.next_part() is not None:  # GCS ignores what follows the file.
            await reader.read(_MAX_FIELD_BYTES)
        verify(claims, data.crc, data.md5)
        return _success(request, fields, request.store.objects.write(target, data))


async def _read_fields(reader: MultipartReader) -> tuple[CIMultiDict[str], str, str]:
    """The fields before the file, and the file's name and type. The reader is left at its data."""
    fields: CIMultiDict[str] = CIMultiDict()
    while len(fields) < _MAX_FIELDS and (headers := await reader.next_part()) is not None:
        _, parameters = parse_content_disposition(headers.get("Content-Disposition"))
        name = parameters.get("name", "")
        if name.lower() == "file":
            filename = content_disposition_filename(parameters) or ""
            return fields, filename, headers.get("Content-Type", "")
        try:
            fields.add(name, (await reader.read(_MAX_FIELD_BYTES)).decode())
        except UnicodeError as error:
            raise invalid(f"The field {quoted(name)} is not valid UTF-8.") from error
    raise invalid(f"The form needs a field named file, among its first {_MAX_FIELDS}.")


def _enforce_policy(fields: CIMultiDict[str], bucket: str) -> range:
    """Refuse a form that breaks its policy, and return the sizes that the policy allows."""
    sizes = range(MAX_OBJECT_SIZE + 1)
    if "policy" not in fields:
        return sizes
    try:
        policy = parse_json(base64.b64decode(fields["policy"]))
    except ValueError as error:
        raise _bad_policy("The policy is not base64.") from error
    expiration = expect(policy.get("expiration"), str, "expiration") or ""
    if parse_time(expiration, "The policy's expiration") < datetime.now(UTC):
        raise _bad_policy("The policy has expired.")

    def value_of(name: str) -> str:
        name = name.removeprefix("$")
        return bucket if name == "bucket" else fields.get(name, "")

    for condition in expect(policy.get("conditions"), list, "conditions") or []:
        match condition:
            case dict():
                holds = all(value_of(name) == str(value) for name, value in condition.items())
            case ["eq", str(name), value]:
                holds = value_of(name) == str(value)
            case ["starts-with", str(name), str(prefix)]:
                holds = value_of(name).startswith(prefix)
            case ["content-length-range", least, most]:
                least, most = (parse_int(n, "content-length-range") or 0 for n in (least, most))
                holds, sizes = True, range(least, most + 1)
            case _:
                raise _bad_policy(f"The policy has an unknown condition: {quoted(condition)}")
        if not holds:
            raise _bad_policy(f"The form does not meet the condition {quoted(condition)}.")
    return sizes


async def _within(chunks: Chunks, sizes: range) -> AsyncIterator[bytes | memoryview]:
    size = 0
    async for chunk in chunks:
        size += len(chunk)
        if size >= sizes.stop:
            raise invalid("The file is larger than the policy allows.", code="EntityTooLarge")
        yield chunk
    if size < sizes.start:
        raise invalid("The file is smaller than the policy allows.", code="EntityTooSmall")


def _success(request: Request, fields: CIMultiDict[str], stored: StoredObject) -> Reply:
    headers, etag = written_headers(stored), xml_etag(stored.resource)
    if redirect := fields.get("success_action_redirect"):
        query = urlencode({"bucket": request.bucket, "key": request.name, "etag": etag})
        return Reply(
            303, headers | {"Location": f"{redirect}{'&' if '?' in redirect else '?'}{query}"}
        )
    status = fields.get("success_action_status")
    if status != "201":
        return Reply(200 if status == "200" else 204, headers)
    elements = [
        ("Location", f"{request.origin}/{request.bucket}/{quote(request.name)}"),
        ("Bucket", request.bucket),
        ("Key", request.name),
        ("ETag", etag),
    ]
    return dataclasses.replace(xml_reply("PostResponse", elements, headers), status=201)


def _bad_policy(message: str) -> ApiError:
    return invalid(message, code="InvalidPolicyDocument")

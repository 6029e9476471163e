"""The XML API's calls on one object."""

import string
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from urllib.parse import quote

from tffs_emulator.api import downloads, intake
from tffs_emulator.api.acls import header_acl
from tffs_emulator.api.copies import copied_fields
from tffs_emulator.api.messages import OCTETS, Reply, Request
from tffs_emulator.api.xml_documents import xml_etag, xml_reply
from tffs_emulator.errors import invalid, unsupported
from tffs_emulator.store import rules
from tffs_emulator.store.checksums import verify
from tffs_emulator.store.conditions import Conditions, condition_not_met, not_modified
from tffs_emulator.store.objects import StoredObject, Target
from tffs_emulator.values import Json, parse_int


def header_conditions(request: Request, prefix: str = "x-goog-if-") -> Conditions:
    names = (f"{prefix}generation-match", f"{prefix}metageneration-match")
    return Conditions(*(parse_int(request.headers.get(name), name) for name in names))


def header_target(request: Request) -> Target:
    """The object that a PUT, or the start of a longer upload, describes in its headers."""
    request.store.buckets.get(request.bucket)
    rules.check_object_name(request.name)
    given: Json = {key: request.header(header) for key, header in rules.HEADER_FIELDS.items()}
    given |= {
        "contentType": given["contentType"] or OCTETS,
        "storageClass": request.header("x-goog-storage-class"),
        "customTime": request.header("x-goog-custom-time"),
        "metadata": intake.header_metadata(request, ("x-goog-meta-", "x-amz-meta-")),
    }
    fields = rules.new_object_fields(given) | header_acl(request, request.header("x-goog-acl"))
    return Target(request.bucket, request.name, fields, header_conditions(request))


def written_headers(stored: StoredObject) -> dict[str, str]:
    return {"ETag": xml_etag(stored.resource), **downloads.version_headers(stored.resource)}


def refuse_aws_chunks(request: Request) -> None:
    # Storing such a body would put its framing into the object.
    if "aws-chunked" in request.header("Content-Encoding"):
        raise unsupported("aws-chunked bodies")


async def get_object(request: Request) -> Reply:
    stored = _addressed(request)
    etag = xml_etag(stored.resource)
    downloads.check_etag(request, etag)
    modified = downloads.last_modified(stored.resource)
    if (since := _date(request, "If-Unmodified-Since")) and modified > since:
        raise condition_not_met()
    if (since := _date(request, "If-Modified-Since")) and modified <= since:
        raise not_modified()
    headers = {"ETag": etag}
    for key, value in stored.resource.get("metadata", {}).items():
        # The JSON API takes metadata that a header cannot hold as it is.
        is_safe = not rules.CONTROL_CHARACTER.search(value)
        safe_value = value if is_safe else quote(value, safe=string.punctuation + " ")
        headers[f"x-goog-meta-{quote(key, safe='')}"] = safe_value
    return downloads.serve(request, stored, headers)


async def put_object(request: Request) -> Reply:
    refuse_aws_chunks(request)
    target = header_target(request)
    claims = intake.header_claims(request)
    with request.store.blobs.draft(intake.new_md5(request, claims)) as draft:
        data = await intake.receive(intake.over_network(request, request.body), draft)
        verify(claims, data.crc, data.md5)
        return Reply(200, written_headers(request.store.objects.write(target, data)))


async def copy_object(request: Request) -> Reply:
    generation = request.headers.get("x-goog-copy-source-generation")
    source = request.store.objects.get(
        request.source_bucket,
        request.source_name,
        parse_int(generation, "x-goog-copy-source-generation"),
        header_conditions(request, "x-goog-copy-source-if-"),
    )
    target = header_target(request)
    directive = request.header("x-goog-metadata-directive") or "COPY"
    if directive not in ("COPY", "REPLACE"):
        raise invalid("x-goog-metadata-directive must be COPY or REPLACE.")
    if directive == "COPY":
        fields = copied_fields(source)
        fields |= {
            key: target.fields[key] for key in target.fields.keys() & {"storageClass", "acl"}
        }
        target = Target(target.bucket, target.name, fields, target.conditions)
    written = request.store.objects.copy(source, target)
    result = [("LastModified", written.resource["updated"]), ("ETag", xml_etag(written.resource))]
    return xml_reply("CopyObjectResult", result, written_headers(written))


async def delete_object(request: Request) -> Reply:
    keep_version = not request.number("generation")
    request.store.objects.delete(_addressed(request), keep_version=keep_version)
    return Reply(204)


def _addressed(request: Request) -> StoredObject:
    return request.store.objects.get(
        request.bucket, request.name, request.number("generation"), header_conditions(request)
    )


def _date(request: Request, header: str) -> datetime | None:
    """HTTP has a server ignore a date that it cannot read."""
    try:
        moment = parsedate_to_datetime(request.header(header))
    except (ValueError, OverflowError):
        return None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)

"""Object bytes going out, for both APIs: ranges, headers and gzip transcoding."""

import itertools
import re
from datetime import datetime
from email.utils import format_datetime

from fastcrc import crc32

from tffs_emulator.api.gzip_streams import inflate
from tffs_emulator.api.messages import OCTETS, Reply, Request, Slice, Stream
from tffs_emulator.errors import ApiError
from tffs_emulator.store.checksums import encode_crc
from tffs_emulator.store.conditions import condition_not_met, not_modified
from tffs_emulator.store.objects import StoredObject
from tffs_emulator.store.rules import HEADER_FIELDS
from tffs_emulator.values import Json

_RANGE = re.compile(r"bytes=([0-9]{0,30})-([0-9]{0,30})")
_COMPRESSED_TYPES = ("application/gzip", "application/x-gzip")


def serve(request: Request, stored: StoredObject, headers: dict[str, str]) -> Reply:
    resource, size = stored.resource, stored.size
    headers = {
        "Content-Type": OCTETS,
        **{header: resource[key] for key, header in HEADER_FIELDS.items() if key in resource},
        "Last-Modified": format_datetime(last_modified(resource), usegmt=True),
        **version_headers(resource),
        "x-goog-storage-class": resource["storageClass"],
        **headers,
    }
    if _is_transcoded(request, resource):
        del headers["Content-Encoding"]
        headers["Warning"] = "214 UploadServer gunzipped"
        headers["X-GUploader-Response-Body-Transformations"] = "gunzipped"
        chunks = inflate(request.store.blobs.chunks(stored.content, 0, size))
        # Data that is not gzip at all is refused here, while there can still be a status.
        first = next(chunks, b"")
        return Reply(200, headers, Stream(stored.content, itertools.chain([first], chunks)))
    headers["Accept-Ranges"] = "bytes"
    wanted = _wanted_range(request.header("Range"), size)
    if wanted is None:
        return Reply(200, headers, Slice(stored.content, 0, size))
    if not request.is_xml:
        del headers["x-goog-hash"]
    if request.has_quirk("hash_of_range"):
        chunks = request.store.blobs.chunks(stored.content, wanted.start, wanted.stop)
        headers["x-goog-hash"] = hash_header(encode_crc(crc32.iscsi(b"".join(chunks))), None)
    headers["Content-Range"] = f"bytes {wanted.start}-{wanted.stop - 1}/{size}"
    return Reply(206, headers, Slice(stored.content, wanted.start, wanted.stop))


def version_headers(resource: Json) -> dict[str, str]:
    headers = {
        "x-goog-generation": resource["generation"],
        "x-goog-metageneration": resource["metageneration"],
        "x-goog-hash": hash_header(resource["crc32c"], resource.get("md5Hash")),
        "x-goog-stored-content-length": resource["size"],
        "x-goog-stored-content-encoding": resource.get("contentEncoding", "identity"),
    }
    if "componentCount" in resource:
        headers["x-goog-component-count"] = str(resource["componentCount"])
    return headers


def hash_header(crc32c: str, md5: str | None) -> str:
    return f"crc32c={crc32c},md5={md5}" if md5 else f"crc32c={crc32c}"


def last_modified(resource: Json) -> datetime:
    return datetime.fromisoformat(resource["timeCreated"]).replace(microsecond=0)


def check_etag(request: Request, etag: str) -> None:
    def lists_it(header: str) -> bool:
        tags = {tag.strip().removeprefix("W/").strip('"') for tag in header.split(",")}
        return "*" in tags or etag.strip('"') in tags

    if (header := request.header("If-Match")) and not lists_it(header):
        raise condition_not_met()
    if (header := request.header("If-None-Match")) and lists_it(header):
        raise not_modified()


def _is_transcoded(request: Request, resource: Json) -> bool:
    if resource.get("contentEncoding") != "gzip":
        return False
    if "no-transform" in resource.get("cacheControl", ""):
        return False
    accepts_gzip = "gzip" in request.header("Accept-Encoding")
    return not accepts_gzip or resource.get("contentType") in _COMPRESSED_TYPES


def _wanted_range(header: str, size: int) -> range | None:
    """The bytes asked for, or None for a header that GCS ignores."""
    found = _RANGE.fullmatch(header)
    first, last = found.groups() if found else ("", "")
    if first:
        if last and int(last) < int(first):
            return None
        wanted = range(int(first), min(int(last) + 1, size) if last else size)
    elif last and size:
        wanted = range(max(size - int(last), 0), size)
    else:
        return None
    if not wanted:
        raise ApiError(
            416,
            "The requested range cannot be satisfied.",
            headers={"Content-Range": f"bytes */{size}"},
        )
    return wanted

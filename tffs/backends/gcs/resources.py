"""GCS object resources, to and from our own values."""

import base64
import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from tffs.core import paths
from tffs.core.backend import WriteOptions
from tffs.core.stat import Stat
from tffs.errors import DataLossError, InvalidArgumentError

Resource = dict[str, Any]

SETTABLE_FIELDS = (
    "cacheControl",
    "contentDisposition",
    "contentEncoding",
    "contentLanguage",
    "customTime",
    "storageClass",
)
LEDGER_KEY = "tffs-ledger"
DEFAULT_CONTENT_TYPE = "application/octet-stream"


def encode_checksum(checksum: int) -> str:
    return base64.b64encode(checksum.to_bytes(4, "big")).decode()


def decode_checksum(text: str | None) -> int | None:
    return int.from_bytes(base64.b64decode(text), "big") if text else None


def timestamp(text: str | None) -> float:
    return datetime.fromisoformat(text).timestamp() if text else 0.0


def describe(url: str, resource: Any) -> Stat:
    """An object from a reply about `url`. A marker, whose name ends in a slash, is its folder."""
    try:
        name: str = resource["name"]
        is_marker = name.endswith("/")
        return Stat(
            f"{paths.GCS}{paths.split_gcs(url)[0]}/{name.removesuffix('/')}",
            size=0 if is_marker else int(resource["size"]),
            is_dir=is_marker,
            mtime_ns=round(timestamp(resource.get("updated")) * 1e6) * 1000,
            version=str(resource["generation"]),
            crc32c=decode_checksum(resource.get("crc32c")),
            details=resource,
        )
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        cause = "the server's reply describes no object; is it a GCS endpoint?"
        raise DataLossError(url, cause) from error


def public_fields(resource: Mapping[str, Any]) -> Resource:
    """A copy of an object's resource, without our own metadata."""
    fields = dict(resource)
    metadata = {key: text for key, text in fields.pop("metadata", {}).items() if key != LEDGER_KEY}
    return fields | {"metadata": metadata} if metadata else fields


def from_options(url: str, options: WriteOptions) -> Resource:
    """Checked now, so that a bad value fails the open and not the end of a long upload."""
    content_type = options.content_type or DEFAULT_CONTENT_TYPE
    if not (
        isinstance(content_type, str) and content_type.isascii() and content_type.isprintable()
    ):
        raise InvalidArgumentError(url, f"content_type {content_type!r} is not a media type")
    if not all(isinstance(text, str) for pair in options.metadata.items() for text in pair):
        raise InvalidArgumentError(url, "metadata keys and values must be strings")
    if options.if_version is not None and not options.if_version.isdecimal():
        raise InvalidArgumentError(url, f"{options.if_version!r} is not a generation number")
    return {"contentType": content_type, "metadata": dict(options.metadata), **options.fields}


def inheritable(resource: Mapping[str, Any]) -> Resource:
    """What must be sent again for a new generation to keep it: compose inherits nothing."""
    names = ("contentType", "metadata", "contexts", *SETTABLE_FIELDS)
    return {name: resource[name] for name in names if name in resource} | placement(resource)


def placement(resource: Mapping[str, Any]) -> Resource:
    """The storage class and key, which a temporary must share with its target."""
    found = {name: resource[name] for name in ("storageClass", "kmsKeyName") if name in resource}
    if "kmsKeyName" in found:  # Replies name a version of the key, and requests may not.
        found["kmsKeyName"] = re.sub(r"/cryptoKeyVersions/[^/]+$", "", found["kmsKeyName"])
    return found

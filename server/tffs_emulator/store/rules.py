"""What GCS accepts as names and as the writable fields of a resource."""

import json
import re

from tffs_emulator.errors import ApiError, invalid, quoted, required
from tffs_emulator.store.retention import MAX_RETENTION_SECONDS
from tffs_emulator.values import Json, expect, format_exact_time, parse_int, parse_time

MAX_OBJECT_SIZE = 5 << 40
_MAX_NAME_BYTES = 1024
_MAX_METADATA_BYTES = 8 * 1024
_MAX_PATH_BYTES = 512
_MAX_FOLDER_LEVELS = 50
_DAY = 24 * 3600
_ZONAL_CLASS = "RAPID"

HEADER_FIELDS = {
    "contentType": "Content-Type",
    "contentEncoding": "Content-Encoding",
    "contentDisposition": "Content-Disposition",
    "contentLanguage": "Content-Language",
    "cacheControl": "Cache-Control",
}
OBJECT_FIELDS: dict[str, type] = {
    **dict.fromkeys(HEADER_FIELDS, str),
    "customTime": str,
    "metadata": dict,
    "temporaryHold": bool,
    "eventBasedHold": bool,
    "retention": dict,
    "contexts": dict,
    "acl": list,
}
BUCKET_FIELDS: dict[str, type] = {
    "storageClass": str,
    "defaultEventBasedHold": bool,
    "cors": list,
    "acl": list,
    "defaultObjectAcl": list,
    **dict.fromkeys(
        (
            "labels", "lifecycle", "versioning", "softDeletePolicy", "billing", "encryption",
            "hierarchicalNamespace", "iamConfiguration", "retentionPolicy", "website", "logging",
            "autoclass", "customPlacementConfig",
        ),
        dict,
    ),
}  # fmt: skip
_STORAGE_CLASSES = (
    "STANDARD", "NEARLINE", "COLDLINE", "ARCHIVE", "MULTI_REGIONAL", "REGIONAL",
    "DURABLE_REDUCED_AVAILABILITY", _ZONAL_CLASS,
)  # fmt: skip

CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
_BUCKET_NAME = re.compile(r"[a-z0-9][a-z0-9._-]{1,220}[a-z0-9]")
_IP_ADDRESS = re.compile(r"[0-9]+(\.[0-9]+){3}")


def check_bucket_name(name: str) -> None:
    if (
        not _BUCKET_NAME.fullmatch(name)
        or not all(1 <= len(part) <= 63 for part in name.split("."))
        or _IP_ADDRESS.fullmatch(name)
        or name.startswith("goog")
        or "google" in name
    ):
        raise invalid(f"Invalid bucket name: {quoted(name)}", code="InvalidBucketName")


def check_object_name(name: str) -> None:
    if not name:
        raise required("name")
    if len(name.encode()) > _MAX_NAME_BYTES:
        raise invalid(f"The maximum object name length is {_MAX_NAME_BYTES} bytes of UTF-8.")
    if (
        name in (".", "..")
        or "\r" in name
        or "\n" in name
        or name.startswith(".well-known/acme-challenge/")
    ):
        raise invalid(f"Invalid object name: {quoted(name)}", code="InvalidObjectName")


def check_hierarchical_name(name: str) -> None:
    base = name.rpartition("/")[2].encode()
    if max(len(base), len(name.encode()) - len(base)) > _MAX_PATH_BYTES:
        raise invalid(
            f"A folder's path and a base name are limited to {_MAX_PATH_BYTES} bytes each."
        )
    if name.count("/") > _MAX_FOLDER_LEVELS:
        raise invalid(f"Folders can be nested {_MAX_FOLDER_LEVELS} levels deep.")


def is_hierarchical(bucket: Json) -> bool:
    return bool(bucket.get("hierarchicalNamespace", {}).get("enabled"))


def is_zonal(bucket: Json) -> bool:
    return bucket.get("storageClass") == _ZONAL_CLASS


def has_autoclass(bucket: Json) -> bool:
    return bool(bucket.get("autoclass", {}).get("enabled"))


def has_uniform_access(bucket: Json) -> bool:
    setting = bucket.get("iamConfiguration", {}).get("uniformBucketLevelAccess")
    return isinstance(setting, dict) and bool(setting.get("enabled"))


def soft_delete_seconds(bucket: Json) -> int:
    # Folders of format version 1 may hold any duration.
    return min(int(bucket["softDeletePolicy"]["retentionDurationSeconds"]), 90 * _DAY)


def check_object_size(size: int) -> None:
    if size > MAX_OBJECT_SIZE:
        raise ApiError(413, "The maximum object size is 5 TiB.")


def object_fields(resource: Json) -> Json:
    """The writable fields that are set in `resource`. Server-set fields are ignored."""
    fields = _typed_fields(resource, OBJECT_FIELDS)
    for key in HEADER_FIELDS:
        value = fields.get(key, "")
        if CONTROL_CHARACTER.search(value) or len(value) > _MAX_METADATA_BYTES:
            raise invalid(f"Invalid value for {key}: {quoted(value)}")
    if "customTime" in fields:
        fields["customTime"] = format_exact_time(parse_time(fields["customTime"], "customTime"))
    if until := expect(fields.get("retention", {}).get("retainUntilTime"), str, "retention"):
        parse_time(until, "retainUntilTime")
    if metadata := _custom_metadata(fields.pop("metadata", {})):
        fields["metadata"] = metadata
    return fields


def new_object_fields(resource: Json) -> Json:
    """As `object_fields`, with those that can be chosen only at creation."""
    fields = _typed_fields(resource, {"storageClass": str, "kmsKeyName": str})
    _normalize_storage_class(fields)
    return object_fields(resource) | fields


def bucket_fields(resource: Json) -> Json:
    fields = _typed_fields(resource, BUCKET_FIELDS)
    _normalize_storage_class(fields)
    for group, key, kind in (
        ("versioning", "enabled", bool),
        ("autoclass", "enabled", bool),
        ("hierarchicalNamespace", "enabled", bool),
        ("billing", "requesterPays", bool),
        ("encryption", "defaultKmsKeyName", str),
    ):
        expect(fields.get(group, {}).get(key), kind, f"{group}.{key}")
    for group, period in (
        ("softDeletePolicy", "retentionDurationSeconds"),
        ("retentionPolicy", "retentionPeriod"),
    ):
        if group in fields:
            seconds = parse_int(fields[group].get(period), period) or 0
            fields[group] = fields[group] | {period: str(seconds)}
    if is_zonal(fields):
        fields.setdefault("hierarchicalNamespace", {"enabled": True})
        fields.setdefault("softDeletePolicy", {"retentionDurationSeconds": "0"})
    if is_hierarchical(fields):
        uniform = {"uniformBucketLevelAccess": {"enabled": True}}
        fields["iamConfiguration"] = uniform | fields.get("iamConfiguration", {})
    _check_combination(fields)
    return fields


def check_periods(fields: Json, old: Json) -> None:
    """Refuse a new period that is out of GCS's range."""

    def changed(group: str, key: str) -> int:
        period = fields.get(group, {}).get(key, 0)
        return 0 if period == old.get(group, {}).get(key) else int(period)

    soft = changed("softDeletePolicy", "retentionDurationSeconds")
    if soft and not 7 * _DAY <= soft <= 90 * _DAY:
        raise invalid("Soft delete lasts from 7 to 90 days, or 0 for off.")
    if changed("retentionPolicy", "retentionPeriod") > MAX_RETENTION_SECONDS:
        raise invalid("A retention period can be 100 years at most.")


def _check_combination(bucket: Json) -> None:
    clashes: dict[str, object] = {}
    if is_hierarchical(bucket):
        clashes |= {
            "versioning": bucket.get("versioning", {}).get("enabled"),
            "holds": bucket.get("defaultEventBasedHold"),
            "a retention policy": bucket.get("retentionPolicy"),
            "fine-grained access": not has_uniform_access(bucket),
        }
    if is_zonal(bucket):
        clashes |= {
            "a flat namespace": not is_hierarchical(bucket),
            "soft delete": soft_delete_seconds(bucket),
            "Autoclass": has_autoclass(bucket),
            "requester pays": bucket.get("billing", {}).get("requesterPays"),
        }
    for feature, is_asked_for in clashes.items():
        if is_asked_for:
            kind = "zonal" if is_zonal(bucket) else "hierarchical"
            raise invalid(f"A {kind} bucket cannot have {feature}.")


def _typed_fields(resource: Json, kinds: dict[str, type]) -> Json:
    return {
        key: value
        for key, value in resource.items()
        if key in kinds and expect(value, kinds[key], key) not in (None, "")
    }


def _normalize_storage_class(fields: Json) -> None:
    if "storageClass" in fields:
        fields["storageClass"] = fields["storageClass"].upper()
        if fields["storageClass"] not in _STORAGE_CLASSES:
            raise invalid(f"Invalid storage class: {quoted(fields['storageClass'])}")


def _custom_metadata(given: Json) -> dict[str, str]:
    metadata = {}
    for key, value in given.items():
        if isinstance(value, dict | list):
            raise invalid(f"The metadata value of {quoted(key)} must be a string.")
        if value is not None:
            metadata[key] = value if isinstance(value, str) else json.dumps(value)
    size = sum(len(key.encode()) + len(value.encode()) for key, value in metadata.items())
    if size > _MAX_METADATA_BYTES:
        raise invalid(
            f"Custom metadata is limited to {_MAX_METADATA_BYTES} bytes; this has {size}.",
            code="MetadataTooLarge",
        )
    return metadata

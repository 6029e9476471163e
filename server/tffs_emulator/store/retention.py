"""Holds and retention: what keeps an object from being deleted or replaced."""

from datetime import UTC, datetime, timedelta

from tffs_emulator.errors import ApiError
from tffs_emulator.values import Json, parse_time

# Ours, and never sent: releasing an event-based hold starts the retention period anew.
HOLD_RELEASED = "holdReleased"
MAX_RETENTION_SECONDS = 3_155_760_000


def policy_expiry(resource: Json, bucket: Json) -> datetime | None:
    """When the bucket's policy lets go of an object; None if that is not yet known, or never."""
    period = int(bucket.get("retentionPolicy", {}).get("retentionPeriod", 0))
    if not period or resource.get("eventBasedHold"):
        return None
    start = parse_time(resource.get(HOLD_RELEASED) or resource["timeCreated"], "timeCreated")
    return start + timedelta(seconds=min(period, MAX_RETENTION_SECONDS))


def require_deletable(resource: Json, bucket: Json) -> None:
    label = f"Object '{resource['bucket']}/{resource['name']}'"
    if resource.get("temporaryHold") or resource.get("eventBasedHold"):
        raise ApiError(
            403,
            f"{label} is under an active hold and cannot be deleted or overwritten.",
            reason="objectUnderActiveHold",
        )
    until = resource.get("retention", {}).get("retainUntilTime")
    expiries = (policy_expiry(resource, bucket), until and parse_time(until, "retainUntilTime"))
    if any(expiry and expiry > datetime.now(UTC) for expiry in expiries):
        raise ApiError(
            403,
            f"{label} is subject to retention and cannot be deleted or overwritten yet.",
            reason="retentionPolicyNotMet",
        )

"""The JSON API's calls on a bucket's notifications."""

from collections.abc import Iterator

from tffs_emulator.api.messages import Reply, Request
from tffs_emulator.errors import ApiError, invalid, quoted
from tffs_emulator.notifications import EVENT_TYPES, TOPIC, Notification
from tffs_emulator.store.buckets import NOTIFICATIONS
from tffs_emulator.values import Json, expect

_SERVICE = "//pubsub.googleapis.com/"
_MAX_CONFIGS = 100
_FIELDS = {
    "topic": str,
    "payload_format": str,
    "event_types": list,
    "object_name_prefix": str,
    "custom_attributes": dict,
}


def notifications_of(bucket: Json) -> Iterator[Notification]:
    for config in bucket.get(NOTIFICATIONS, []):
        origin = f"projects/_/buckets/{bucket['name']}/notificationConfigs/{config['id']}"
        yield Notification(
            config["topic"].removeprefix(_SERVICE),
            tuple(config.get("event_types", ())),
            prefix=config.get("object_name_prefix", ""),
            payload_format=config["payload_format"],
            attributes=config.get("custom_attributes", {}) | {"notificationConfig": origin},
        )


async def list_configs(request: Request) -> Reply:
    page: Json = {"kind": "storage#notifications"}
    if configs := _stored(request):
        page["items"] = [_describe(request, config) for config in configs]
    return request.reply(page)


async def create_config(request: Request) -> Reply:
    config = _checked(await request.json())
    others = _stored(request)
    if len(others) >= _MAX_CONFIGS:
        raise invalid(f"A bucket can have {_MAX_CONFIGS} notifications at most.")
    # Each change raises the metageneration, so no id is given twice.
    config["id"] = request.store.buckets.get(request.bucket)["metageneration"]
    request.store.buckets.amend(request.bucket, {NOTIFICATIONS: [*others, config]})
    return request.reply(_describe(request, config))


async def get_config(request: Request) -> Reply:
    return request.reply(_describe(request, _addressed(request)))


async def delete_config(request: Request) -> Reply:
    doomed = _addressed(request)
    others = [config for config in _stored(request) if config != doomed]
    request.store.buckets.amend(request.bucket, {NOTIFICATIONS: others})
    return Reply(204)


async def get_service_account(request: Request) -> Reply:
    """The account that set-up scripts allow to publish on their topic."""
    address = "service-0@gs-project-accounts.iam.gserviceaccount.com"
    return request.reply({"kind": "storage#serviceAccount", "email_address": address})


def _stored(request: Request) -> list[Json]:
    return list(request.store.buckets.get(request.bucket).get(NOTIFICATIONS, []))


def _addressed(request: Request) -> Json:
    for config in _stored(request):
        if config["id"] == request.item:
            return config
    raise ApiError(404, f"No such notification: {quoted(request.item)}")


def _describe(request: Request, config: Json) -> Json:
    link = f"{request.origin}/storage/v1/b/{request.bucket}/notificationConfigs/{config['id']}"
    return {"kind": "storage#notification", "etag": config["id"], "selfLink": link} | config


def _checked(given: Json) -> Json:
    config = {key: given[key] for key, kind in _FIELDS.items() if expect(given.get(key), kind, key)}
    topic = config.get("topic", "").removeprefix(_SERVICE)
    if not TOPIC.fullmatch(topic):
        raise invalid(f"The topic must be {_SERVICE}projects/PROJECT/topics/TOPIC.")
    if config.setdefault("payload_format", "JSON_API_V1") not in ("JSON_API_V1", "NONE"):
        raise invalid("The payload_format must be JSON_API_V1 or NONE.")
    for event_type in config.get("event_types", []):
        if event_type not in EVENT_TYPES.values():
            raise invalid(f"Invalid event type: {quoted(event_type)}")
    if not all(isinstance(value, str) for value in config.get("custom_attributes", {}).values()):
        raise invalid("The values of custom_attributes must be strings.")
    return config | {"topic": _SERVICE + topic}

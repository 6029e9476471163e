"""Sends events to a Pub/Sub emulator over its REST API, in order for each topic."""

import asyncio
import base64
import contextlib
import json
import logging
import time
from urllib.parse import quote

import aiohttp

from tffs_emulator.api.notification_configs import notifications_of
from tffs_emulator.api.objects import describe_object
from tffs_emulator.direct import DirectAccess
from tffs_emulator.notifications import Event, Notification
from tffs_emulator.values import Json, now

_logger = logging.getLogger("tffs_emulator")

_MAX_WAITING = 100_000
_MAX_BATCH = 100
# Compose starts Pub/Sub beside this server, and its topics are often made later still.
_RETRY_SECONDS = 60
_RETRY_PAUSE = 0.5
_FLUSH_SECONDS = 2


class Publisher:
    def __init__(self, host: str, from_flags: Notification | None, server: DirectAccess) -> None:
        self._host = host
        self._from_flags = [from_flags] if from_flags else []
        self._server = server
        self._session = aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(10))
        self._queues: dict[str, asyncio.Queue[Json]] = {}
        self._senders: list[asyncio.Task[None]] = []

    def announce(self, event: Event) -> None:
        """Queue a message for each notification that wants `event`. No write waits for Pub/Sub."""
        bucket = self._server.store.buckets.get(event.resource["bucket"])
        for notification in (*self._from_flags, *notifications_of(bucket)):
            if notification.wants(event):
                try:
                    message = self._message(event, notification, bucket)
                    self._queue(notification.topic).put_nowait(message)
                except asyncio.QueueFull:
                    _logger.warning("dropped an event: too many wait for %s", notification.topic)

    async def close(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_FLUSH_SECONDS):
                for queue in list(self._queues.values()):
                    await queue.join()
        for sender in self._senders:
            sender.cancel()
        await self._session.close()

    def _message(self, event: Event, notification: Notification, bucket: Json) -> Json:
        attributes = {
            **notification.attributes,
            **event.attributes,
            "eventType": event.type,
            "eventTime": now(),
            "payloadFormat": notification.payload_format,
            "bucketId": bucket["name"],
            "objectId": event.resource["name"],
            "objectGeneration": event.resource["generation"],
        }
        if notification.payload_format == "NONE":
            return {"attributes": attributes}
        origin = self._server.controls.external_url or self._server.origin
        payload = json.dumps(describe_object(event.resource, bucket, origin)).encode()
        return {"attributes": attributes, "data": base64.b64encode(payload).decode()}

    def _queue(self, topic: str) -> asyncio.Queue[Json]:
        if topic not in self._queues:
            self._queues[topic] = asyncio.Queue(_MAX_WAITING)
            self._senders.append(asyncio.create_task(self._send_all(topic)))
        return self._queues[topic]

    async def _send_all(self, topic: str) -> None:
        queue = self._queues[topic]
        while True:
            batch = [await queue.get()]
            batch += (queue.get_nowait() for _ in range(min(queue.qsize(), _MAX_BATCH - 1)))
            await self._send(topic, batch)
            for _ in batch:
                queue.task_done()

    async def _send(self, topic: str, messages: list[Json]) -> None:
        deadline = time.monotonic() + _RETRY_SECONDS
        if not (failure := await self._post(topic, messages)):
            return
        _logger.warning("cannot publish to %s at %s, retrying: %s", topic, self._host, failure)
        while failure and time.monotonic() < deadline:
            await asyncio.sleep(_RETRY_PAUSE)
            failure = await self._post(topic, messages)
        if failure:
            _logger.warning("dropped %d events for %s: %s", len(messages), topic, failure)

    async def _post(self, topic: str, messages: list[Json]) -> str | None:
        """Publish once, and return the reason if that failed."""
        url = f"http://{self._host}/v1/{quote(topic, safe='/:')}:publish"
        try:
            async with self._session.post(url, json={"messages": messages}) as reply:
                await reply.read()
                return None if reply.ok else f"HTTP {reply.status}"
        except (aiohttp.ClientError, TimeoutError) as error:
            return str(error) or type(error).__name__

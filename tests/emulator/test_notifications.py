"""Events, as a server with Pub/Sub's publish route receives them."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from tffs_emulator import Emulator

from tests.emulator.client import BUCKETS, Client
from tests.emulator.process import FREE_HTTP, running, wait_until

CONFIGS = f"{BUCKETS}/bucket/notificationConfigs"
FLAGS = ("-event.pubsub-project-id", "p", "-event.pubsub-topic=t")


class PubSub(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status = self.server.refusals.pop() if self.server.refusals else 200
        if status == 200:
            self.server.messages += [each | {"path": self.path} for each in body["messages"]]
        self.send_response_only(status)
        self.end_headers()


@pytest.fixture
def pubsub(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), PubSub) as server:
        server.messages, server.refusals = [], []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("PUBSUB_EMULATOR_HOST", f"127.0.0.1:{server.server_port}")
        yield server
        server.shutdown()


def events(pubsub, count):
    wait_until(lambda: len(pubsub.messages) >= count)
    attributes = [message["attributes"] for message in pubsub.messages]
    return [(each["eventType"].removeprefix("OBJECT_"), each["objectId"]) for each in attributes]


def test_the_flags_choose_the_events(pubsub, tmp_path):
    (tmp_path / "bucket/in").mkdir(parents=True)
    (tmp_path / "bucket/in/seeded").touch()
    flags = (*FLAGS, "-event.bucket=bucket", "-event.object-prefix=in/", "-data", tmp_path)
    with running(*FREE_HTTP, *flags, env={"FAKE_GCS_EVENT_LIST": "finalize, delete"}) as (_, api):
        api.send("POST", BUCKETS, {"name": "other"})
        api.send("PUT", "/other/in/a", b"x")
        api.upload("out/a", b"x")
        written = api.upload("in/a", b"x").json
        assert api.upload("in/a", b"y", ifGenerationMatch=0).status == 412
        api.patch("in/a", {"contentType": "a/b"})
        api.delete("in/a")
        assert events(pubsub, 2) == [("FINALIZE", "in/a"), ("DELETE", "in/a")]
    first = pubsub.messages[0]
    assert first["path"] == "/v1/projects/p/topics/t:publish"
    assert json.loads(base64.b64decode(first["data"])) == written
    assert first["attributes"]["objectGeneration"] == written["generation"]


def test_a_buckets_own_notification_sees_every_change_in_order(pubsub):
    with Emulator() as emulator, Client(emulator.url) as api:
        emulator.create_bucket("bucket", versioning={"enabled": True})
        given = {
            "topic": "projects/p/topics/t",
            "payload_format": "NONE",
            "custom_attributes": {"k": "v"},
        }
        config = api.send("POST", CONFIGS, given).json
        assert api.send("GET", CONFIGS).json["items"] == [config]
        old, new = (api.upload("a", b"x").json["generation"] for _ in range(2))
        api.patch("a", {"contentType": "a/b"})
        api.move("a", "b")
        api.delete("a", generation=old)
        assert api.send("DELETE", f"{CONFIGS}/{config['id']}").status == 204
        api.upload("unheard", b"")
    assert events(pubsub, 7) == [
        *(("FINALIZE", "a"), ("ARCHIVE", "a"), ("FINALIZE", "a"), ("METADATA_UPDATE", "a")),
        *(("DELETE", "a"), ("FINALIZE", "b"), ("DELETE", "a")),
    ]
    archived, replacing = (message["attributes"] for message in pubsub.messages[1:3])
    assert (archived["overwrittenByGeneration"], replacing["overwroteGeneration"]) == (new, old)
    assert archived["k"] == "v" and "data" not in pubsub.messages[0]


def test_events_wait_for_a_topic_that_is_made_late(pubsub):
    pubsub.refusals.append(404)
    with Emulator(event_pubsub_project_id="p", event_pubsub_topic="t") as emulator:
        emulator.create_bucket("bucket")
        for name in "ab":
            emulator.put("bucket", name, b"")
        assert events(pubsub, 2) == [("FINALIZE", "a"), ("FINALIZE", "b")]


def test_without_a_pubsub_emulator_it_warns_and_serves():
    with running(*FREE_HTTP, *FLAGS, env={"PUBSUB_EMULATOR_HOST": ""}) as (process, api):
        assert "PUBSUB_EMULATOR_HOST is not set" in process.stderr.readline()
        api.send("POST", BUCKETS, {"name": "bucket"})
        assert api.upload("a", b"x").status == 200


def test_bad_settings_are_refused(api):
    with pytest.raises(ValueError, match="both"):
        Emulator(event_pubsub_topic="t")
    with pytest.raises(ValueError, match="metadataUpdate"):
        Emulator(event_pubsub_project_id="p", event_pubsub_topic="t", event_list=["create"])
    for given in ({"topic": "t"}, {"topic": "projects/p/topics/t", "event_types": ["finalize"]}):
        assert api.send("POST", CONFIGS, given).status == 400
    assert "items" not in api.send("GET", CONFIGS).json

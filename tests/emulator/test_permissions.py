"""Roles, denied permissions and 403 in place of 404."""

import pytest
from tffs_emulator import Emulator

from tests.emulator.client import BUCKETS

CALLS = {
    "read": lambda api: api.download("a"),
    "xml read": lambda api: api.send("GET", "/bucket/a"),
    "list": lambda api: api.list(),
    "layout": lambda api: api.send("GET", f"{BUCKETS}/bucket/storageLayout"),
    "bucket": lambda api: api.send("GET", f"{BUCKETS}/bucket"),
    "create": lambda api: api.upload("new", b"x"),
    "replace": lambda api: api.upload("a", b"x"),
    "patch": lambda api: api.patch("a", {}),
    "compose": lambda api: api.compose("composed", ["a"]),
    "consume": lambda api: api.compose("joined", ["b"], {"deleteSourceObjects": True}),
    "move": lambda api: api.move("c", "moved"),
    "delete": lambda api: api.delete("a"),
}


@pytest.mark.parametrize(
    "role, denied, refused",
    [
        ("admin", [], set()),
        ("objectUser", [], {"bucket"}),
        ("admin", ["storage.buckets.*"], {"bucket"}),
        ("objectUser", ["storage.objects.list"], {"bucket", "list", "layout"}),
        ("admin", ["storage.objects.delete"], {"replace", "consume", "delete"}),
        ("objectCreator", [], CALLS.keys() - {"create"}),
        ("objectViewer", [], CALLS.keys() - {"read", "xml read", "list", "layout"}),
    ],
)
def test_each_call_needs_its_permissions(emulator, api, role, denied, refused):
    emulator.role, emulator.denied = role, denied
    for name in "abc":
        emulator.put("bucket", name, b"x")
    statuses = {call: send(api).status for call, send in CALLS.items()}
    assert {call for call, status in statuses.items() if status >= 300} == refused
    assert {statuses[call] for call in refused} <= {403}


def test_a_creator_finishes_a_session_but_replaces_nothing(emulator, api):
    emulator.role = "objectCreator"
    assert api.chunk(api.start_upload({"name": "a"}), "0-0/1", b"x").status == 200
    assert api.upload("a", b"y", ifGenerationMatch=0).status == 412
    assert b"storage.objects.delete" in api.upload("a", b"y").body


def test_permissions_can_be_asked_for(api):
    api.send("PUT", "/_internal/config", {"role": "objectViewer"})
    query = "permissions=storage.objects.get&permissions=storage.objects.create"
    reply = api.send("GET", f"{BUCKETS}/bucket/iam/testPermissions?{query}")
    assert reply.json["permissions"] == ["storage.objects.get"]


def test_a_missing_object_can_be_hidden(emulator, api):
    assert api.stat("absent").status == 404
    emulator.quirks = ["hide_missing"]
    assert {api.stat("absent").status, api.download("absent").status} == {403}


@pytest.mark.parametrize(
    "setting", [{"role": "owner"}, {"denied": ["objects.list"]}, {"quirks": ["x"]}, {"denied": [1]}]
)
def test_a_misspelt_setting_is_refused(api, setting):
    assert api.send("PUT", "/_internal/config", setting).status == 400
    with pytest.raises(ValueError):
        Emulator(**setting)

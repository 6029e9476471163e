"""Listing and restoring what was removed for good."""

import pytest

from tests.emulator.client import BUCKETS, MIB, OBJECTS


def deleted(api, **query):
    items = api.list(softDeleted="true", **query).json.get("items", [])
    return [(item["name"], item["generation"]) for item in items]


def test_a_replaced_object_is_listed_described_and_restored(api):
    old = api.upload_multipart({"name": "a", "metadata": {"k": "v"}}, b"old").json["generation"]
    live = api.upload("a", b"new").json["generation"]
    assert deleted(api) == [("a", old)]
    resource = api.stat("a", softDeleted="true", generation=old).json
    assert resource["softDeleteTime"] < resource["hardDeleteTime"]
    assert api.stat("a", softDeleted="true").status == 400
    assert api.download("a", generation=old).status == 404
    assert api.download("a", generation=old, softDeleted="true").status == 400

    assert api.restore("a", generation=old, ifGenerationMatch=0).status == 412
    assert api.restore("a", generation=live).refusal == (412, "objectNotSoftDeleted")
    assert api.restore("a", generation=1).refusal == (404, "notFound")
    restored = api.restore("a", generation=old).json
    assert restored["generation"] not in (old, live) and "softDeleteTime" not in restored
    assert (restored["metadata"], api.download("a").body) == ({"k": "v"}, b"old")
    assert deleted(api) == [("a", old), ("a", live)]


def test_a_version_is_soft_deleted_only_by_its_generation(api):
    api.configure_bucket(versioning={"enabled": True})
    generation = api.upload("a", b"x").json["generation"]
    api.delete("a", ifGenerationMatch=generation)
    assert (deleted(api), len(api.list(versions="true").json["items"])) == ([], 1)
    api.delete("a", generation=generation)
    assert deleted(api) == [("a", generation)]
    assert "timeDeleted" not in api.restore("a", generation=generation).json


def test_moves_and_consumed_sources_bypass_it(api):
    api.upload("a", b"x")
    api.move("a", "b")
    api.compose("c", ["b"], {"deleteSourceObjects": True})
    assert deleted(api) == []


def test_restoring_needs_a_policy(api):
    api.configure_bucket(softDeletePolicy={"retentionDurationSeconds": 0})
    generation = api.upload("a", b"x").json["generation"]
    api.delete("a")
    assert api.restore("a", generation=generation).refusal == (400, "SoftDeletePolicyRequired")


@pytest.mark.parametrize("overwrite, kept", [(False, b"live"), (True, b"2")])
def test_a_bulk_restore_takes_the_last_of_each_name(emulator, api, overwrite, kept):
    for name in ("d/a", "d/b", "other"):
        api.upload(name, b"1")
        api.upload(name, b"2")
        api.delete(name)
    api.upload("d/b", b"live")
    too_late = {"softDeletedAfterTime": "2999-01-01T00:00:00Z"}
    assert api.send("POST", f"{OBJECTS}/bulkRestore", too_late).json["done"]
    assert emulator.names("bucket") == ["d/b"]
    api.send("POST", f"{OBJECTS}/bulkRestore", {"matchGlobs": ["d/*"], "allowOverwrite": overwrite})
    assert [emulator.get("bucket", name) for name in ("d/a", "d/b", "other")] == [b"2", kept, None]


def test_the_oldest_make_room_and_a_deleted_bucket_keeps_none(on_disk):
    _, api, files = on_disk
    api.configure_bucket(softDeletePolicy={"retentionDurationSeconds": 604800})
    api.upload("1", bytes(20 * MIB))
    for name in "234":
        api.compose(name, ["1"] * 20)
    for name in "1234":
        api.delete(name)
    assert [name for name, _ in deleted(api)] == ["3", "4"]
    assert api.send("DELETE", f"{BUCKETS}/bucket").status == 204
    assert not list(files.iterdir())

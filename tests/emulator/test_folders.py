"""Hierarchical buckets."""

from urllib.parse import quote

import pytest

from tests.emulator.client import BUCKETS, Client
from tests.emulator.process import wait_until

FOLDERS = f"{BUCKETS}/bucket/folders"


@pytest.fixture
def emulator(gcs_emulator):
    gcs_emulator.create_bucket("bucket", hierarchicalNamespace={"enabled": True})
    return gcs_emulator


def at(name):
    return f"{FOLDERS}/{quote(name, safe='')}"


def rename(api, source, destination, **query):
    return api.send("POST", f"{at(source)}/renameTo/folders/{quote(destination, safe='')}", **query)


def test_writes_make_folders_that_outlast_their_objects(emulator, api):
    api.upload("a/b/c", b"x")
    api.copy("a/b/c", "d//e")
    api.move("a/b/c", "a/f")
    assert emulator.folders("bucket") == ["a/", "a/b/", "d/", "d//"]
    assert "prefixes" not in api.list(prefix="a/", delimiter="/").json
    page = api.list(prefix="a/", delimiter="/", includeFoldersAsPrefixes="true").json
    assert (page["prefixes"], [item["name"] for item in page["items"]]) == (["a/b/"], ["a/f"])
    assert api.list(includeFoldersAsPrefixes="true").status == 400


def test_folders_and_objects_are_paged_together(api):
    for name in ("a/", "c/x/", "e/"):
        api.send("POST", FOLDERS, {"name": name}, recursive="true")
    for name in ("b", "c/y", "d/z"):
        api.upload(name, b"")
    seen, page = [], {"nextPageToken": ""}
    while "nextPageToken" in page:
        query = {"delimiter": "/", "includeFoldersAsPrefixes": "true", "maxResults": 1}
        page = api.list(pageToken=page["nextPageToken"], **query).json
        seen += page.get("prefixes", []) + [item["name"] for item in page.get("items", [])]
    assert seen == ["a/", "b", "c/", "d/", "e/"]


def test_create_get_list_and_delete(emulator, api):
    assert api.send("POST", FOLDERS, {"name": "a/b/"}).status == 412
    created = api.send("POST", FOLDERS, {"name": "a/b/c/"}, recursive="true").json
    assert (created["kind"], created["id"]) == ("storage#folder", "bucket/a/b/c/")
    assert api.send("GET", created["selfLink"]).json == created
    assert api.send("POST", FOLDERS, {"name": "a/"}).status == 409

    def listed(**query):
        return [item["name"] for item in api.send("GET", FOLDERS, **query).json["items"]]

    assert listed(prefix="a/", delimiter="/") == ["a/", "a/b/"]
    assert listed(startOffset="a/b", endOffset="a/b/c") == ["a/b/"]
    token = api.send("GET", FOLDERS, pageSize=2).json["nextPageToken"]
    assert listed(pageToken=token) == ["a/b/c/"]

    api.upload("a/b/c/", b"")
    assert [api.send("DELETE", at(name)).status for name in ("a/b/", "a/b/c/")] == [409, 409]
    api.delete("a/b/c/")
    assert api.send("DELETE", at("a/b/c/"), ifMetagenerationMatch=2).status == 412
    assert [api.send("DELETE", at("a/b/c/")).status for _ in range(2)] == [204, 404]
    api.upload("a/b/d", b"x")
    assert api.send("POST", f"{at('a/b/')}/deleteRecursive").json["done"]
    assert (emulator.folders("bucket"), emulator.names("bucket")) == (["a/"], [])
    assert api.send("DELETE", f"{BUCKETS}/bucket").status == 204


def test_a_rename_moves_everything_and_keeps_generations(emulator, api):
    generation = api.upload("a/b/c", b"x").json["generation"]
    api.upload("a", b"beside")
    api.send("POST", FOLDERS, {"name": "a/empty/"})
    operation = rename(api, "a/", "z/").json
    assert (operation["done"], operation["response"]["name"]) == (True, "z/")
    assert api.send("GET", operation["selfLink"]).json == operation
    assert emulator.folders("bucket") == ["z/", "z/b/", "z/empty/"]
    assert emulator.names("bucket") == ["a", "z/b/c"]
    assert api.download("z/b/c", generation=generation).body == b"x"


def test_a_refused_or_failed_rename_changes_nothing(emulator, api):
    deep = f"a/{'x' * 500}/file"
    api.upload(deep, b"x")
    api.upload("b/file", b"x")
    before = emulator.folders("bucket")
    for source, destination, status in (
        ("absent/", "c/", 404),
        ("a/", "b/", 409),
        ("a/", "a/c/", 400),
        ("a/", "no/parent/", 412),
    ):
        assert rename(api, source, destination).status == status
    assert rename(api, "a/", "c/", ifSourceMetagenerationMatch=2).status == 412
    assert rename(api, "a/", f"{'y' * 20}/").json["error"]["code"] == 3
    assert (emulator.folders("bucket"), emulator.names("bucket")) == (before, [deep, "b/file"])


def test_a_slow_rename_is_polled_and_closes_its_folders_meanwhile(emulator, api):
    api.upload("a/file", b"x")
    emulator.quirks = ["slow_operations"]
    operation = rename(api, "a/", "b/").json
    assert "done" not in operation
    write = api.upload("b/new", b"x")
    assert write.status == 409 or api.send("GET", operation["selfLink"]).json["done"]
    wait_until(lambda: api.send("GET", operation["selfLink"]).json.get("done"))
    assert (api.download("b/file").body, api.upload("b/new", b"x").status) == (b"x", 200)


def test_a_soft_deleted_object_has_a_restore_token(api):
    generation = api.upload("a/file", b"x").json["generation"]
    api.delete("a/file")
    (item,) = api.list(softDeleted="true").json["items"]
    assert api.restore("a/file", generation=generation, restoreToken="other").status == 404
    assert api.restore("a/file", generation=generation, restoreToken=item["restoreToken"]).json


def test_what_a_hierarchical_bucket_refuses(api):
    assert api.upload("a/" * 51 + "b", b"").status == api.upload("x" * 513, b"").status == 400
    assert api.upload_multipart({"name": "a", "temporaryHold": True}, b"").status == 400


def test_a_flat_bucket_has_no_folders(emulator):
    emulator.create_bucket("flat")
    with Client(emulator.url) as api:
        assert api.send("POST", f"{BUCKETS}/flat/folders", {"name": "a/"}).status == 400
        assert api.send("GET", f"{BUCKETS}/flat/folders").status == 400

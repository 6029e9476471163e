import pytest

from tests.emulator.client import BUCKETS, path_of


def create(api, name, **fields):
    return api.send("POST", BUCKETS, {"name": name} | fields, project="p")


def test_a_created_bucket_can_be_read_back(api):
    created = create(api, "new", location="eu", labels={"a": "b"}).json
    assert api.send("GET", f"{BUCKETS}/new").json == created
    expected = {
        "kind": "storage#bucket",
        "metageneration": "1",
        "location": "EU",
        "locationType": "multi-region",
        "storageClass": "STANDARD",
        "labels": {"a": "b"},
        "softDeletePolicy": {"retentionDurationSeconds": "604800"},
    }
    assert expected.items() <= created.items()


def test_a_taken_name_conflicts(api):
    assert create(api, "bucket").refusal == (409, "conflict")


@pytest.mark.parametrize(
    "name",
    ["ab", "a" * 64, "Upper", "-dash", "dash-", "a..b", "1.2.3.4", "googly", "my-google", "../up"],
)
def test_a_bad_name_is_refused(api, name):
    assert create(api, name).refusal == (400, "invalid")


def test_a_name_with_dots_may_have_222_characters(api):
    name = ".".join(["a" * 63] * 3 + ["b" * 30])
    assert create(api, name).status == 200
    assert create(api, name + "b").status == 400


def test_listing_needs_a_project_and_pages(api):
    assert api.send("GET", BUCKETS).refusal == (400, "required")
    for name in ("x-3", "x-1", "x-2"):
        create(api, name)
    query = {"project": "p", "prefix": "x-", "maxResults": 2}
    first = api.send("GET", BUCKETS, **query).json
    last = api.send("GET", BUCKETS, pageToken=first["nextPageToken"], **query).json
    assert [item["name"] for item in first["items"] + last["items"]] == ["x-1", "x-2", "x-3"]
    assert "nextPageToken" not in last


def test_patch_merges_on_a_condition(api):
    create(api, "new", labels={"a": "1", "b": "2"})
    change = {"labels": {"a": None, "c": "3"}}
    assert api.send("PATCH", f"{BUCKETS}/new", change, ifMetagenerationMatch=2).status == 412
    patched = api.send("PATCH", f"{BUCKETS}/new", change, ifMetagenerationMatch=1).json
    assert (patched["labels"], patched["metageneration"]) == ({"b": "2", "c": "3"}, "2")
    assert api.send("GET", f"{BUCKETS}/new", ifMetagenerationNotMatch=2).status == 304


def test_only_an_empty_bucket_can_be_deleted(api):
    api.upload("a", b"x")
    assert api.send("DELETE", f"{BUCKETS}/bucket").refusal == (409, "conflict")
    api.delete("a")
    assert api.send("DELETE", f"{BUCKETS}/bucket").status == 204
    for reply in (api.list(), api.stat("a"), api.upload("a", b"x")):
        assert reply.refusal == (404, "notFound")
        assert b"bucket does not exist" in reply.body


def test_the_layout_is_flat(api):
    layout = api.send("GET", f"{BUCKETS}/bucket/storageLayout").json
    assert layout["hierarchicalNamespace"] == {"enabled": False}


def test_requester_pays_needs_a_user_project(emulator, api):
    emulator.create_bucket("paid", billing={"requesterPays": True})
    emulator.put("paid", "a", b"x")
    assert api.send("GET", path_of("a", "paid")).refusal == (400, "userProjectMissing")
    assert api.send("GET", path_of("a", "paid"), userProject="p").status == 200
    assert api.send("GET", "/paid/a", headers={"x-goog-user-project": "p"}).body == b"x"


def test_a_retention_policy_protects_objects(api):
    api.send("PATCH", f"{BUCKETS}/bucket", {"retentionPolicy": {"retentionPeriod": 3600}})
    api.upload("a", b"x")
    assert api.delete("a").refusal == (403, "retentionPolicyNotMet")
    assert api.upload("a", b"y").refusal == (403, "retentionPolicyNotMet")

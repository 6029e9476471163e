"""ACLs and IAM policies, which are data: checked, stored and given back."""

import pytest
from tffs_emulator import Emulator

from tests.emulator.client import BUCKETS, Client, path_of

BUCKET = f"{BUCKETS}/bucket"
PUBLIC = {"entity": "allUsers", "role": "READER"}
UNIFORM = {"uniformBucketLevelAccess": {"enabled": True}}
VIEWERS = {"role": "roles/storage.objectViewer", "members": ["allUsers"]}


def grants(api, path):
    return {entry["entity"]: entry["role"] for entry in api.send("GET", path).json["items"]}


@pytest.mark.parametrize(
    "path", [f"{path_of('d/acl')}/acl", f"{BUCKET}/acl", f"{BUCKET}/defaultObjectAcl"]
)
def test_entries_are_added_changed_and_removed(api, path):
    api.upload("d/acl", b"x")
    before, user = grants(api, path), "user-a@example.test"
    added = api.send("POST", path, {"entity": user, "role": "READER"}).json
    assert added == api.send("GET", f"{path}/{user}").json and added["email"] == "a@example.test"
    assert api.send("PATCH", f"{path}/{user}", {"role": "OWNER"}).json["role"] == "OWNER"
    for bad in ({"entity": user, "role": "KING"}, {"entity": "me", "role": "READER"}, {}):
        assert api.send("POST", path, bad).refusal == (400, "invalid")
    assert grants(api, path) == before | {user: "OWNER"}
    assert api.send("DELETE", f"{path}/{user}").status == 204
    assert api.send("DELETE", f"{path}/{user}").status == 404
    assert grants(api, path) == before


def test_an_acl_change_is_a_metadata_change(api):
    before = api.upload("a", b"x").json
    api.send("POST", f"{path_of('a')}/acl", PUBLIC)
    after = api.stat("a").json
    assert (after["generation"], after["metageneration"]) == (before["generation"], "2")
    assert "acl" not in after and "acl" not in api.send("GET", BUCKET).json


@pytest.mark.parametrize(
    "write",
    [
        lambda api: api.upload("b", b"", predefinedAcl="publicRead"),
        lambda api: api.upload_multipart({"name": "b", "acl": [PUBLIC]}, b""),
        lambda api: api.chunk(api.start_upload({"name": "b"}, predefinedAcl="publicRead"), "*/0"),
        lambda api: api.copy("a", "b", destinationPredefinedAcl="publicRead"),
        lambda api: api.compose("b", ["a"], destinationPredefinedAcl="publicRead"),
        lambda api: api.send("PUT", "/bucket/b", b"", {"x-goog-acl": "public-read"}),
        lambda api: api.upload("b", b"") and api.patch("b", {}, predefinedAcl="publicRead"),
        lambda api: api.send("POST", f"{BUCKET}/defaultObjectAcl", PUBLIC) and api.copy("a", "b"),
    ],
)
def test_every_write_can_set_the_acl(api, write):
    api.upload("a", b"x")
    assert write(api).status == 200
    assert grants(api, f"{path_of('b')}/acl")["allUsers"] == "READER"
    assert "allUsers" not in grants(api, f"{path_of('a')}/acl")


def test_uniform_access_refuses_acls_and_nothing_else(emulator, api):
    api.upload("a", b"x", predefinedAcl="publicRead")
    api.configure_bucket(iamConfiguration=UNIFORM)
    refusals = [
        api.send("GET", f"{path_of('a')}/acl"),
        api.send("POST", f"{BUCKET}/acl", PUBLIC),
        api.upload("b", b"", predefinedAcl="private"),
        api.send("PATCH", BUCKET, {}, predefinedAcl="publicRead"),
    ]
    assert {reply.status for reply in refusals} == {400} and emulator.names("bucket") == ["a"]
    assert "acl" not in api.patch("a", {"contentType": "a/b"}, projection="full").json


def test_a_policy_is_replaced_only_at_its_etag(api):
    first = api.send("GET", f"{BUCKET}/iam").json
    second = api.send("PUT", f"{BUCKET}/iam", first | {"bindings": [VIEWERS]}).json
    assert second["bindings"] == [VIEWERS] and second["etag"] != first["etag"]
    assert api.send("PUT", f"{BUCKET}/iam", first).status == 412
    conditional = VIEWERS | {"condition": {"title": "t", "expression": "true"}}
    for bad in (VIEWERS | {"members": ["me"]}, VIEWERS | {"role": "viewer"}, conditional):
        assert api.send("PUT", f"{BUCKET}/iam", {"bindings": [bad]}).status == 400
    assert api.send("GET", f"{BUCKET}/iam").json == second
    assert (
        api.send("PUT", f"{BUCKET}/iam", {"bindings": [conditional], "version": 3}).json["version"]
        == 3
    )


def test_they_need_their_permissions(emulator, api):
    api.upload("a", b"x")
    emulator.role = "objectUser"
    for path in (f"{path_of('a')}/acl", f"{BUCKET}/acl", f"{BUCKET}/iam"):
        assert api.send("GET", path).status == 403


def test_they_outlast_a_restart_and_an_update_of_the_bucket(tmp_path):
    emulator = Emulator(filesystem_root=tmp_path)
    with emulator, Client(emulator.url) as api:
        api.send("POST", BUCKETS, {"name": "bucket"}, predefinedAcl="publicRead")
        api.send("PUT", f"{BUCKET}/iam", {"bindings": [VIEWERS]})
        assert "iamPolicy" not in api.configure_bucket(labels={"k": "v"}, iamPolicy={}).json
    with emulator, Client(emulator.url) as api:
        assert grants(api, f"{BUCKET}/acl")["allUsers"] == "READER"
        assert api.send("GET", f"{BUCKET}/iam").json["bindings"] == [VIEWERS]


def test_the_python_clients_helpers(bucket):
    blob = bucket.blob("a")
    blob.upload_from_string(b"x")
    blob.make_public()
    assert bucket.blob("a").acl.has_entity("allUsers")
    bucket.make_public(future=True)
    policy = bucket.get_iam_policy(requested_policy_version=3)
    policy.bindings.append({"role": VIEWERS["role"], "members": {"allUsers"}})
    assert bucket.set_iam_policy(policy)[VIEWERS["role"]] == {"allUsers"}

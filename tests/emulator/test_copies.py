"""Compose, copy, rewrite and move."""

import random

import pytest

from tests.emulator.client import BUCKETS, KIB, MIB, crc32c

CONSUME = {"deleteSourceObjects": True}


def disk_usage(files):
    return sum(path.stat().st_size for path in files.iterdir())


def test_a_composite_has_a_count_and_no_md5(api):
    for name in ("a", "bc", "empty"):
        api.upload(name, b"" if name == "empty" else name.encode())
    api.compose("first", ["a", "empty", "bc"])
    resource = api.compose("second", ["first", "a", "first"]).json
    assert (resource["componentCount"], resource["crc32c"]) == (7, crc32c(b"abcaabc"))
    assert "md5Hash" not in resource
    api.upload("a", b"changed")
    api.delete("first")
    reply = api.download("second")
    assert (reply.body, reply.headers["x-goog-hash"]) == (
        b"abcaabc",
        f"crc32c={resource['crc32c']}",
    )


def test_compose_takes_1_to_32_sources(api):
    api.upload("a", b"x")
    assert api.compose("b", []).refusal == (400, "required")
    assert api.compose("b", ["a"] * 33).refusal == (400, "invalid")
    assert api.compose("b", ["a"] * 32).json["size"] == "32"


def test_compose_stops_at_5_tib_and_the_count_at_2_to_the_31(api):
    api.upload("a", b"x")
    for _ in range(8):
        resource = api.compose("a", ["a"] * 32).json
    assert (resource["size"], resource["componentCount"]) == (str(1 << 40), 2**31 - 1)
    assert api.compose("b", ["a"] * 6).refusal == (413, "uploadTooLarge")
    assert api.compose("b", ["a"] * 5).status == 200
    assert api.download("b", {"Range": "bytes=-3"}).body == b"xxx"


def test_compose_inherits_no_metadata_and_ignores_what_the_server_sets(emulator, api):
    stale = emulator.put("bucket", "a", b"x", contentType="text/csv", metadata={"k": "v"})
    assert not {"contentType", "metadata"} & api.compose("a", ["a"]).json.keys()
    resource = api.compose(
        "a", [{"name": "a", "generation": None}] * 2, {"destination": stale}
    ).json
    assert (resource["metadata"], resource["crc32c"]) == ({"k": "v"}, crc32c(b"xx"))
    assert "md5Hash" not in resource


def test_compose_keeps_the_one_storage_class_of_its_sources(emulator, api):
    emulator.put("bucket", "cold", b"x", storageClass="COLDLINE")
    emulator.put("bucket", "usual", b"x")
    assert api.compose("a", ["cold", "usual"]).refusal == (400, "invalid")
    assert api.compose("a", ["cold", "cold"]).json["storageClass"] == "COLDLINE"


@pytest.mark.parametrize(
    ("source", "status"),
    [
        ({"name": "absent"}, 404),
        ({"name": "a", "generation": "1"}, 404),
        ({"name": "a", "objectPreconditions": {"ifGenerationMatch": 1}}, 412),
        ({"name": "a", "generation": 2, "objectPreconditions": {"ifGenerationMatch": 1}}, 412),
        ({}, 400),
        (7, 400),
    ],
)
def test_a_bad_source_changes_nothing(api, source, status):
    api.upload("a", b"x")
    before = api.list().json
    assert api.compose("b", ["a", source], CONSUME).refusal[0] == status
    assert api.list().json == before


def test_deleted_sources_leave_no_version_and_the_result_stays(api):
    api.send("PATCH", f"{BUCKETS}/bucket", {"versioning": {"enabled": True}})
    api.upload("log", b"a")
    api.upload("piece", b"b")
    resource = api.compose("log", ["log", "piece"], CONSUME).json
    assert api.list(versions="true").json["items"] == [resource]
    assert api.download("log").body == b"ab"


def test_copy_and_compose_share_their_sources_bytes(on_disk):
    _, api, files = on_disk
    api.upload("a", bytes(MIB))
    api.copy("a", "b")
    api.copy("b", "c", verb="rewriteTo")
    assert api.compose("d", ["a", "b", "c"] * 10).json["size"] == str(30 * MIB)
    assert disk_usage(files) == MIB
    for name in "abcd":
        api.delete(name)
    assert not list(files.iterdir())


def test_a_log_of_small_appends_stays_one_file(on_disk):
    _, api, files = on_disk
    api.upload("log", b"")
    lines = [b"%d\n" % index for index in range(200)]
    for line in lines:
        api.upload("piece", line)
        api.compose("log", ["log", "piece"], CONSUME)
    assert [path.read_bytes() for path in files.iterdir()] == [b"".join(lines)]


def test_a_refused_compose_leaves_the_files_alone(on_disk):
    emulator, api, files = on_disk
    emulator.put("bucket", "log", b"a", temporaryHold=True)
    api.upload("piece", b"b")
    assert api.compose("log", ["log", "piece"]).status == 403
    assert disk_usage(files) == 2


@pytest.mark.parametrize("seed", range(3))
def test_any_order_of_calls_matches_a_dict(on_disk, seed):
    _, api, files = on_disk
    choose = random.Random(seed)
    model = {}
    for _ in range(150):
        name = choose.choice("abcde")
        sources = choose.choices(sorted(model), k=choose.choice([1, 2, 9])) if model else []
        joined = sum(len(model[source]) for source in sources)
        if not sources or joined > 30 * MIB or choose.random() < 0.3:
            model[name] = choose.randbytes(choose.choice([0, 5, 100 * KIB, 257 * KIB]))
            api.upload(name, model[name])
        else:
            data, consume = b"".join(model[source] for source in sources), choose.random() < 0.2
            api.compose(name, sources, {"deleteSourceObjects": consume})
            model = {key: model[key] for key in model if not (consume and key in sources)}
            model[name] = data
        name = choose.choice(sorted(model))
        if data := model[name]:
            start = choose.randrange(len(data))
            reply = api.download(name, {"Range": f"bytes={start}-{start + MIB - 1}"})
            assert reply.body == data[start : start + MIB]
    for name, data in model.items():
        assert (api.download(name).body, api.stat(name).json["crc32c"]) == (data, crc32c(data))
        api.delete(name)
    assert not list(files.iterdir())


@pytest.mark.parametrize("verb", ["copyTo", "rewriteTo"])
def test_a_copy_takes_all_metadata_from_the_source_or_all_from_the_body(emulator, api, verb):
    source = emulator.put("bucket", "a", b"x", metadata={"k": "v"}, temporaryHold=True)
    api.copy("a", "same", verb=verb)
    api.copy("a", "own", {"cacheControl": "c"}, verb=verb)
    same, own = api.stat("same").json, api.stat("own").json
    assert (same["metadata"], same["md5Hash"]) == ({"k": "v"}, source["md5Hash"])
    assert "temporaryHold" not in same
    assert own["cacheControl"] == "c" and "metadata" not in own


def test_a_rewrite_within_a_location_takes_one_call(api):
    api.upload("a", bytes(3 * MIB))
    reply = api.copy("a", "a", verb="rewriteTo", maxBytesRewrittenPerCall=MIB).json
    assert reply["done"] and reply["resource"]["size"] == reply["objectSize"] == str(3 * MIB)


def test_a_rewrite_across_locations_goes_by_tokens(emulator, api):
    emulator.create_bucket("far", location="EU")
    data = random.Random(0).randbytes(2 * MIB + 1)
    api.upload("a", data)

    def rewrite(name="b", **query):
        return api.copy("a", name, verb="rewriteTo", bucket="far", **query)

    assert rewrite(maxBytesRewrittenPerCall=MIB + 1).status == 400
    first = rewrite(maxBytesRewrittenPerCall=MIB).json
    second = rewrite(rewriteToken=first["rewriteToken"]).json
    assert (second["done"], second["totalBytesRewritten"]) == (False, str(2 * MIB))
    assert emulator.names("far") == []
    assert rewrite("other", rewriteToken=second["rewriteToken"]).status == 400
    assert rewrite(rewriteToken="expired-1").status == 410
    assert rewrite(rewriteToken=second["rewriteToken"]).json["done"]
    assert emulator.get("far", "b") == data


def test_move_keeps_data_and_metadata_under_a_new_generation(emulator, api):
    api.upload("a", b"x")
    api.upload("b", b"replaced")
    old = api.patch("a", {"metadata": {"k": "v"}}).json
    assert api.move("a", "a").refusal == (400, "invalid")
    moved = api.move("a", "b").json
    assert (moved["metadata"], moved["metageneration"]) == ({"k": "v"}, "1")
    assert moved["generation"] != old["generation"]
    assert (emulator.names("bucket"), api.download("b").body) == (["b"], b"x")

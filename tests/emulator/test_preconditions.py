import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.emulator.client import MIB, UPLOAD, path_of


def resumable(api, data=b"new", **query):
    started = api.send("POST", UPLOAD, {"name": "a"}, uploadType="resumable", **query)
    return api.send("PUT", started.headers["Location"], data) if started.status == 200 else started


WRITES = {
    "media": lambda api, **query: api.upload("a", b"new", **query),
    "multipart": lambda api, **query: api.upload_multipart({"name": "a"}, b"new", **query),
    "resumable": resumable,
    "copy": lambda api, **query: api.copy("source", "a", **query),
    "rewrite": lambda api, **query: api.copy("source", "a", verb="rewriteTo", **query),
    "move": lambda api, **query: api.move("source", "a", **query),
    "compose": lambda api, **query: api.compose("a", ["source"], **query),
}
CALLS = WRITES | {
    "stat": lambda api, **query: api.stat("a", **query),
    "download": lambda api, **query: api.download("a", **query),
    "patch": lambda api, **query: api.patch("a", {"cacheControl": "c"}, **query),
    "update": lambda api, **query: api.send("PUT", path_of("a"), {}, **query),
    "delete": lambda api, **query: api.delete("a", **query),
}


def race(count, attempt):
    barrier = threading.Barrier(count, timeout=30)

    def run(index):
        barrier.wait()
        return attempt(index)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


@pytest.mark.parametrize("call", CALLS)
def test_conditions_hold_on_every_call(api, call):
    api.upload("source", b"new")
    generation = api.upload("a", b"old").json["generation"]
    before = api.list().json
    for failing in (
        {"ifGenerationMatch": 0},
        {"ifGenerationMatch": 1},
        {"ifGenerationMatch": generation, "ifMetagenerationMatch": 2},
    ):
        assert CALLS[call](api, **failing).refusal == (412, "conditionNotMet")
    if call != "compose":
        for failing in ({"ifGenerationNotMatch": generation}, {"ifMetagenerationNotMatch": 1}):
            reply = CALLS[call](api, **failing)
            assert (reply.status, reply.body) == (304, b"")
    assert api.list().json == before
    passing = {"ifGenerationMatch": generation, "ifMetagenerationMatch": 1}
    assert CALLS[call](api, ifGenerationNotMatch=0, **passing).status in (200, 204)


@pytest.mark.parametrize("call", WRITES)
def test_conditions_on_an_absent_object(api, call):
    api.upload("source", b"new")
    assert WRITES[call](api, ifGenerationMatch=1).status == 412
    assert WRITES[call](api, ifGenerationMatch=0).status == 200
    assert api.download("a").body == b"new"


@pytest.mark.parametrize("call", ["copy", "rewrite", "move"])
def test_conditions_on_the_source(api, call):
    generation = api.upload("source", b"new").json["generation"]
    assert WRITES[call](api, ifSourceGenerationMatch=1).status == 412
    assert WRITES[call](api, ifSourceMetagenerationMatch=2).status == 412
    assert WRITES[call](api, ifSourceGenerationNotMatch=generation).status == 304
    assert api.stat("a").status == 404
    assert WRITES[call](api, ifSourceGenerationMatch=generation).status == 200


def test_one_of_many_creators_wins(api):
    # Bodies this large take many turns of the server's loop, so the uploads overlap.
    bodies = [bytes([index]) * 2 * MIB for index in range(12)]
    ways = [
        lambda data: api.upload("a", data, ifGenerationMatch=0),
        lambda data: api.upload_multipart({"name": "a"}, data, ifGenerationMatch=0),
        lambda data: resumable(api, data, ifGenerationMatch=0),
        lambda data: api.send("PUT", "/bucket/a", data, {"x-goog-if-generation-match": "0"}),
    ]
    statuses = race(12, lambda index: ways[index % 4](bodies[index]).status)
    assert sorted(statuses) == [200] + [412] * 11
    assert api.download("a").body == bodies[statuses.index(200)]


def test_racing_appends_each_land_once(emulator, api):
    api.upload("log", b"")

    def append(writer):
        for line in range(10):
            api.upload(f"piece{writer}", f"{writer}:{line}\n".encode())
            status = 412
            while status == 412:
                status = api.compose(
                    "log",
                    ["log", f"piece{writer}"],
                    {"deleteSourceObjects": True},
                    ifGenerationMatch=api.stat("log").json["generation"],
                ).status
            assert status == 200

    race(6, append)
    lines = api.download("log").body.decode().split()
    assert sorted(lines) == [f"{writer}:{line}" for writer in range(6) for line in range(10)]
    assert emulator.names("bucket") == ["log"]


def test_one_of_many_patches_or_moves_wins(emulator, api):
    api.upload("a", b"x")
    patches = race(8, lambda _: api.patch("a", {}, ifMetagenerationMatch=1).status)
    assert sorted(patches) == [200] + [412] * 7
    moves = race(8, lambda index: api.move("a", str(index)).status)
    assert sorted(moves) == [200] + [404] * 7
    assert emulator.names("bucket") == [str(moves.index(200))]


def test_256_connections_at_once_are_all_served(api):
    all_open = threading.Barrier(256, timeout=60)

    def visit(index):
        api.upload(str(index), str(index).encode())
        all_open.wait()
        return int(api.download(str(index)).body)

    assert race(256, visit) == list(range(256))

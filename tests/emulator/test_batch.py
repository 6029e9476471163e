import email
import json

import pytest
from tffs_emulator import Fault

from tests.emulator.client import MIB, OBJECTS, UPLOAD


def batch(api, calls, *, newline="\r\n", **query):
    lines = []
    for index, call in enumerate(calls):
        lines += ["--edge", "Content-Type: application/http", f"Content-ID: <{index}>", "", call]
    body = "\n".join([*lines, "--edge--"]).replace("\n", newline).encode()
    headers = {"Content-Type": "multipart/mixed; boundary=edge"}
    return api.send("POST", "/batch/storage/v1", body, headers, **query)


def parts(reply):
    assert reply.status == 200 and '"' not in reply.headers["Content-Type"]
    head = f"Content-Type: {reply.headers['Content-Type']}\r\n\r\n".encode()
    return email.message_from_bytes(head + reply.body).get_payload()


def statuses(reply):
    return [int(part.get_payload().split()[1]) for part in parts(reply)]


@pytest.mark.parametrize("newline", ["\r\n", "\n"])
def test_calls_succeed_or_fail_separately_in_order(emulator, api, newline):
    api.upload("a", b"")
    api.upload("b", b"")
    calls = [
        f"DELETE {OBJECTS}/a HTTP/1.1\n\n",
        f"DELETE {OBJECTS}/absent HTTP/1.1\n\n",
        f'PATCH {api.url}{OBJECTS}/b HTTP/1.1\nAccept: */*\n\n{{"cacheControl": "c"}}',
    ]
    reply = batch(api, calls, newline=newline, fields="cacheControl")
    assert statuses(reply) == [204, 404, 200]
    assert [part["Content-ID"] for part in parts(reply)] == [f"<response-{n}>" for n in range(3)]
    assert json.loads(parts(reply)[2].get_payload().splitlines()[-1]) == {"cacheControl": "c"}
    assert emulator.names("bucket") == ["b"]


def test_a_batch_carries_no_object_bytes_and_no_internal_call(emulator, api):
    api.upload("a", b"")
    calls = [
        f"GET {OBJECTS}/a?alt=media",
        f"POST {UPLOAD}?name=b\n\nx",
        "DELETE /bucket/a",
        "POST /_internal/delete_all",
    ]
    assert statuses(batch(api, calls)) == [400] * 4
    assert emulator.names("bucket") == ["a"]


def test_a_batch_over_a_limit_or_with_a_bad_part_runs_nothing(emulator, api):
    api.upload("a", b"")
    delete = f"DELETE {OBJECTS}/a"
    assert batch(api, [delete] * 101).refusal[0] == 400
    assert batch(api, [delete, "not a request"]).refusal[0] == 400
    assert batch(api, [delete + "\n\n" + " " * 10 * MIB]).refusal[0] == 413
    assert batch(api, []).refusal[0] == 400
    assert statuses(batch(api, [delete] * 100)) == [204] + [404] * 99


def test_a_status_fault_hits_one_part(emulator, api):
    emulator.inject(Fault("status", call="delete", name="b", status=429))
    assert statuses(batch(api, [f"DELETE {OBJECTS}/{name}" for name in "abc"])) == [404, 429, 404]

import random

import pytest

from tests.emulator.client import QUANTUM, UPLOAD, crc32c, md5
from tests.emulator.process import wait_until

DATA = random.Random(0).randbytes(3 * QUANTUM + 10)
SIZE = len(DATA)


@pytest.fixture
def session(api):
    return api.start_upload({"name": "a"})


def send(api, session, start, stop, total="*", headers=None):
    return api.chunk(session, f"{start}-{stop - 1}/{total}", DATA[start:stop], headers)


def stored(reply):
    assert (reply.status, reply.body, reply.headers["Location"]) == (308, b"", None)
    acknowledged = reply.headers["Range"]
    return int(acknowledged.removeprefix("bytes=0-")) + 1 if acknowledged else 0


def test_chunks_add_up_and_nothing_shows_before_the_end(api):
    session = api.start_upload(None, {"X-Upload-Content-Type": "text/csv"}, name="a")
    assert stored(api.chunk(session, "*/*")) == 0
    assert stored(send(api, session, 0, QUANTUM)) == QUANTUM
    assert stored(api.chunk(session, f"*/{SIZE}")) == QUANTUM
    assert api.stat("a").status == 404
    resource = send(api, session, QUANTUM, SIZE, SIZE, {"X-Goog-Meta-Key": "v"}).json
    assert (resource["crc32c"], resource["md5Hash"]) == (crc32c(DATA), md5(DATA))
    assert (resource["contentType"], resource["metadata"]) == ("text/csv", {"key": "v"})
    assert api.download("a").body == DATA


@pytest.mark.parametrize("headers", [{}, {"Content-Range": "bytes 0-*/*"}])
@pytest.mark.parametrize("method", ["PUT", "POST"])
def test_one_request_may_carry_everything(api, session, method, headers):
    assert api.send(method, session, DATA, headers).json["md5Hash"] == md5(DATA)


@pytest.mark.parametrize("size", [0, QUANTUM])
def test_an_empty_request_finishes_at_the_stored_size(api, session, size):
    if size:
        send(api, session, 0, size)
    assert api.chunk(session, f"*/{size}").json["md5Hash"] == md5(DATA[:size])


def test_a_finished_session_repeats_its_answer(api, session):
    resource = send(api, session, 0, SIZE, SIZE).json
    assert api.chunk(session, "*/*").json == resource
    assert send(api, session, 0, SIZE, SIZE).json == resource
    assert api.stat("a").json == resource


def test_the_256_kib_rule(api, session):
    assert send(api, session, 0, QUANTUM - 1).refusal == (400, "invalid")
    assert stored(api.chunk(session, "*/*")) == 0
    assert stored(send(api, session, 0, 2 * QUANTUM + 5)) == 2 * QUANTUM
    assert send(api, session, 2 * QUANTUM, SIZE, SIZE).json["md5Hash"] == md5(DATA)


def test_bytes_sent_again_are_skipped_unread(api, session):
    send(api, session, 0, 2 * QUANTUM)
    assert stored(api.chunk(session, f"0-{QUANTUM - 1}/*", bytes(QUANTUM))) == 2 * QUANTUM
    assert send(api, session, QUANTUM, SIZE, SIZE).json["md5Hash"] == md5(DATA)
    assert api.download("a").body == DATA


def test_a_gap_gets_503_in_plain_text(api, session):
    reply = send(api, session, QUANTUM, 2 * QUANTUM)
    assert (reply.status, reply.headers.get_content_type()) == (503, "text/plain")
    assert b"exceeds already uploaded size" in reply.body


@pytest.mark.parametrize(
    ("span", "body", "headers"),
    [
        ("nonsense", b"x", {}),
        (f"{QUANTUM}-{QUANTUM + 9}/{QUANTUM + 10}", b"short", {}),
        (f"{QUANTUM}-{QUANTUM}/{QUANTUM + 1}", b"long", {}),
        (f"{QUANTUM}-{QUANTUM + 1}/{QUANTUM + 1}", b"xx", {}),
        ("*/5", b"", {}),
        ("*/*", b"body", {}),
        (f"{QUANTUM}-{QUANTUM}/{QUANTUM + 1}", b"x", {"X-Goog-Meta-Big": "v" * 9000}),
    ],
)
def test_a_bad_chunk_leaves_the_session_as_it_was(api, session, span, body, headers):
    send(api, session, 0, QUANTUM)
    assert api.chunk(session, span, body, headers).refusal == (400, "invalid")
    assert stored(api.chunk(session, "*/*")) == QUANTUM
    assert send(api, session, QUANTUM, SIZE, SIZE).json["md5Hash"] == md5(DATA)


def test_a_declared_size_binds(api):
    session = api.start_upload({"name": "a"}, {"X-Upload-Content-Length": "10"})
    assert send(api, session, 0, 5, 5).status == 400
    assert api.send("PUT", session, DATA[:11]).status == 400
    assert send(api, session, 0, 10).json["size"] == "10"


@pytest.mark.parametrize(
    ("fields", "headers"),
    [
        ({}, {"X-Goog-Hash": f"crc32c={crc32c(b'other')}"}),
        ({"crc32c": crc32c(b"other")}, {}),
        ({"md5Hash": md5(b"other")}, {}),
    ],
)
def test_a_wrong_checksum_makes_no_object(api, fields, headers):
    session = api.start_upload({"name": "a"} | fields)
    assert send(api, session, 0, SIZE, SIZE, headers).refusal == (400, "invalid")
    assert api.chunk(session, f"*/{SIZE}").status == 400
    assert api.stat("a").status == 404


def test_conditions_are_checked_again_at_the_end(api):
    session = api.start_upload({"name": "a"}, ifGenerationMatch=0)
    api.upload("a", b"first")
    assert send(api, session, 0, SIZE, SIZE).refusal == (412, "conditionNotMet")
    assert api.download("a").body == b"first"


def test_a_cancelled_session_is_gone(api, session):
    send(api, session, 0, QUANTUM)
    assert api.send("DELETE", session).status == 499
    assert api.chunk(session, "*/*").status == 410
    assert api.chunk(session + "0", "*/*").status == 404
    assert api.send("DELETE", UPLOAD, uploadType="resumable").refusal[0] == 400


def test_the_go_client_gets_its_308_in_a_header(api, session):
    reply = send(api, session, 0, QUANTUM, headers={"X-GUploader-No-308": "yes"})
    assert (reply.status, reply.headers["X-Http-Status-Code-Override"]) == (200, "308")


@pytest.mark.parametrize(
    ("span", "early", "late"),
    [
        (f"{QUANTUM}-{QUANTUM + 1}/{QUANTUM + 2}", b"1\r\nx\r\n", b"1\r\ny\r\n0\r\n\r\n"),
        (f"*/{QUANTUM}", b"", b"0\r\n\r\n"),
    ],
)
def test_a_request_overtaken_by_its_retry_changes_nothing(
    emulator, api, session, span, early, late
):
    send(api, session, 0, QUANTUM)
    emulator.clear_requests()
    head = f"Host: x\r\nContent-Range: bytes {span}\r\nTransfer-Encoding: chunked\r\n\r\n"
    with api.raw_socket() as slow:
        slow.sendall(f"PUT {session} HTTP/1.1\r\n{head}".encode() + early)
        wait_until(lambda: emulator.requests)
        resource = api.chunk(session, f"*/{QUANTUM}").json
        slow.sendall(late)
        assert slow.recv(4096).startswith(b"HTTP/1.1 200")
    assert api.stat("a").json == resource

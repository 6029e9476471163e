"""TLS, proxies, and servers that are not GCS."""

import fsspec
import pytest
import trustme
from tffs_emulator import Emulator, Fault

from tests.faults.servers import serving, tunnel
from tests.support import MIB, noise
from tffs import errors
from tffs.net import bulk_tls

DATA = noise(20 * MIB + 3)


@pytest.fixture
def secure(tmp_path, monkeypatch):
    authority = trustme.CA()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "s")
    authority.cert_pem.write_to_path(tmp_path / "authority")
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "authority"))
    with Emulator(scheme="https", cert_location=tmp_path / "s") as gcs:
        gcs.create_bucket("bucket")
        yield gcs


def connect(url, **options):
    # A project of its own keeps it from the connections of an earlier test on the same port.
    project = noise(8, None).hex()
    return fsspec.filesystem("tffs", endpoint_url=url, token="anon", project=project, **options)


@pytest.mark.parametrize("bulk", [True, False])
def test_bytes_cross_tls_whole_through_cuts_and_stalls(secure, monkeypatch, bulk):
    if not bulk:
        monkeypatch.setattr(bulk_tls, "_openssl", lambda: None)
    fs = connect(secure.url, idle_timeout=1)
    secure.inject(Fault("cut", call="upload", after=MIB))
    fs.pipe("bucket/f", DATA)
    for kind in ("cut", "stall"):
        secure.inject(Fault(kind, call="download", after=MIB + 1))
    assert (fs.cat("bucket/f"), secure.faults_fired) == (DATA, 3)
    for size in (1, 4095, 4097, 16385, 32769, 131073):
        assert fs.cat_file("bucket/f", 5, 5 + size) == DATA[5 : 5 + size]


def test_an_untrusted_or_misnamed_certificate_is_refused(secure, monkeypatch):
    with pytest.raises(errors.FailedPreconditionError, match="untrusted certificate"):
        connect(secure.url.replace("127.0.0.1", "localhost")).ls("bucket")
    monkeypatch.delenv("REQUESTS_CA_BUNDLE")
    with pytest.raises(errors.FailedPreconditionError, match="REQUESTS_CA_BUNDLE"):
        connect(secure.url).ls("bucket")
    assert secure.requests == []


def test_a_missing_bundle_names_its_variable(secure, monkeypatch, tmp_path):
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "absent"))
    with pytest.raises(errors.FailedPreconditionError, match=r"absent: .*REQUESTS_CA_BUNDLE"):
        connect(secure.url).ls("bucket")


def test_a_proxy_is_used_unless_no_proxy_says_otherwise(secure, monkeypatch):
    secure.put("bucket", "f", b"data")
    with serving(tunnel) as proxy:
        monkeypatch.setenv("https_proxy", proxy.url.replace("//", "//user:p%40ss@"))
        for no_proxy, tunnels in (("127.0.0.1", 0), ("other.invalid", 1)):
            monkeypatch.setenv("no_proxy", no_proxy)
            monkeypatch.setenv("NO_PROXY", no_proxy)
            assert (connect(secure.url).cat("bucket/f"), len(proxy.seen)) == (b"data", tunnels)
    assert proxy.seen[0].headers["Proxy-Authorization"] == "Basic dXNlcjpwQHNz"


@pytest.mark.parametrize("body", [b"<html>Sign in</html>", b"{}", b'{"items": [{}], "name": 3}'])
def test_a_reply_that_is_not_gcss_is_an_error_of_ours(body):
    with serving(lambda request: request.reply(200, body)) as server:
        fs = connect(server.url, retry_timeout=0)
        looks = [fs.cat, fs.info, fs.touch] + [fs.ls] * (body != b"{}")
        for look in looks:
            with pytest.raises(errors.DataLossError, match="gs://bucket/f"):
                look("bucket/f")


def test_a_server_that_ignores_ranges_still_gives_the_right_bytes():
    def whole(request):
        request.reply(200, DATA[:MIB], **{"x-goog-generation": 1})

    with serving(whole) as server:
        assert connect(server.url).cat_file("bucket/f", 500_000, 500_009) == DATA[500_000:500_009]


def test_a_reply_from_the_wrong_offset_is_never_delivered():
    def shifted(request):
        request.reply(206, b"wrong", **{"x-goog-generation": 1, "Content-Range": "bytes 20-24/99"})

    with serving(shifted) as server, pytest.raises(errors.DataLossError, match="from 20"):
        connect(server.url, retry_timeout=0).cat_file("bucket/f", 10, 15)


def test_an_object_that_grows_within_one_generation_is_read_to_its_new_end():
    content = bytearray(DATA[:300_000])

    def ranged(request):
        first, last = map(int, request.headers["Range"].removeprefix("bytes=").split("-"))
        body = bytes(content[first : last + 1])
        span = f"bytes {first}-{first + len(body) - 1}/{len(content)}"
        request.reply(206, body, **{"x-goog-generation": 1, "Content-Range": span})

    def zonal(request):
        if "alt=media" in request.path:
            return ranged(request)
        return request.reply(200, b'{"name": "f", "generation": "1", "size": "%d"}' % len(content))

    with serving(zonal) as server:
        fs = connect(server.url)
        for size in (300_000, 300_050):
            content[:] = DATA[:size]
            with fs.open("bucket/f") as file:
                file.seek(299_990)
                assert file.read() == DATA[299_990:size]


def test_a_policys_refusal_of_an_append_is_not_taken_for_a_race():
    def policed(request):
        if request.command == "GET":
            return request.reply(404, b"{}")
        return request.reply(412, b'{"error": {"message": "Request violates constraint c"}}')

    with serving(policed) as server:
        file = connect(server.url).open("bucket/f", "ab")
        with pytest.raises(errors.FailedPreconditionError, match="violates constraint"):
            file.close()
    assert [request.command for request in server.seen] == ["GET", "POST"]

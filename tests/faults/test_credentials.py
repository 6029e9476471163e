import json
import logging
import traceback
import urllib.parse
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from google.oauth2 import credentials

import tffs
from tests.faults.servers import serving
from tests.support import run_python
from tffs import errors


@pytest.fixture(scope="module")
def private_key():
    key = rsa.generate_private_key(65537, 2048)
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    return key.private_bytes(*form, serialization.NoEncryption()).decode()


@pytest.fixture
def issuer(gcs, monkeypatch, private_key):
    """A token service that hands out whatever token the emulator now wants."""
    monkeypatch.delenv("STORAGE_EMULATOR_HOST")
    gcs.token = "secret-1"
    gcs.put("bucket", "f", b"data")

    def answer(request):
        if server.refusals:
            request.reply(*server.refusals.pop())
        else:
            request.reply(200, {"access_token": gcs.token, "expires_in": server.lifetime})

    with serving(answer) as server:
        server.refusals, server.lifetime = [], 3600
        server.key = {
            "type": "service_account",
            "project_id": "project",
            "client_email": "robot@project.invalid",
            "private_key": private_key,
            "token_uri": server.url,
        }
        yield server


def connect(gcs, token, **options):
    return fsspec.filesystem("tffs", endpoint_url=gcs.url, token=token, **options)


@pytest.mark.parametrize("form", ["default", "file", "dict", "object"])
def test_each_form_of_credentials_is_refreshed_when_refused(
    gcs, issuer, tmp_path, monkeypatch, form
):
    (path := tmp_path / "key.json").write_text(json.dumps(issuer.key))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(path))
    user = credentials.Credentials(None, "refresh", None, issuer.url, "id", "secret")
    fs = connect(gcs, {"default": None, "file": path, "dict": issuer.key, "object": user}[form])
    for issued, gcs.token in enumerate(["secret-1", "secret-2"], 1):
        with ThreadPoolExecutor(8) as pool:
            assert set(pool.map(fs.cat, ["bucket/f"] * 16)) == {b"data"}
        assert len(issuer.seen) == issued


def test_a_token_about_to_expire_is_refreshed_before_it_is_refused(gcs, issuer):
    issuer.lifetime = 1
    fs = connect(gcs, issuer.key)
    for gcs.token in ("secret-1", "secret-2"):
        assert fs.cat("bucket/f") == b"data"
    assert 401 not in {request.status for request in gcs.requests}


def test_an_outage_of_the_token_service_is_outlasted(gcs, issuer):
    fs = connect(gcs, issuer.key)
    fs.cat("bucket/f")
    gcs.token, issuer.refusals = "secret-2", [(503, {"error": "temporarily_unavailable"})] * 3
    assert (fs.cat("bucket/f"), issuer.refusals) == (b"data", [])


def test_a_revoked_key_or_a_wrong_token_is_unauthenticated(gcs, issuer):
    issuer.refusals = [(400, {"error": "invalid_grant"})]
    for token, cause in [(issuer.key, "invalid_grant"), ("anon", "401"), ("wrong", "401")]:
        with pytest.raises(errors.UnauthenticatedError, match=f"gs://bucket/f: .*{cause}"):
            connect(gcs, token).cat("bucket/f")
    assert connect(gcs, "secret-1").cat("bucket/f") == b"data"


@pytest.mark.parametrize("content", [None, "", "<html>", "[]", '{"type": "service_account"}', "{}"])
def test_a_bad_key_file_is_unauthenticated(gcs, issuer, tmp_path, content):
    if content is not None:
        (tmp_path / "key.json").write_text(content)
    with pytest.raises(errors.UnauthenticatedError, match="gs://bucket/f"):
        connect(gcs, tmp_path / "key.json").cat("bucket/f")


def test_absent_credentials_say_what_to_set(gcs, tmp_path):
    program = """
        import sys, tffs
        try:
            tffs.open("gs://bucket/f", storage_options={"endpoint_url": sys.argv[1]})
        except PermissionError as error:
            print(error)
    """
    bare = {"HOME": str(tmp_path), "NO_GCE_CHECK": "true", "GCE_METADATA_IP": "127.0.0.1:9"}
    assert "GOOGLE_APPLICATION_CREDENTIALS" in run_python(program, gcs.url, env=bare)


def test_a_token_is_in_no_error_log_or_repr(caplog):
    caplog.set_level(logging.DEBUG)
    token = "secret-" + "value"

    def echo(request):
        request.reply(403, {"error": {"message": str(request.headers)}})

    with serving(echo) as server:
        fs = fsspec.filesystem("tffs", endpoint_url=server.url, token=token)
        with pytest.raises(PermissionError) as caught, fs.open("bucket/f", "w") as file:
            file.write("data")
    assert token in server.seen[0].headers["Authorization"]
    shown = [*traceback.format_exception(caught.value), caplog.text, repr(caught.value)]
    shown += map(repr, (fs, file, file.buffer, tffs.Options(token=token)))
    assert token not in "".join(shown)


@pytest.mark.parametrize("status", [302, 307, 308])
def test_a_redirect_is_not_followed(status):
    with (
        serving(lambda request: request.reply(200, {})) as other,
        serving(lambda request: request.reply(status, b"", Location=other.url)) as server,
        pytest.raises(errors.UnknownError, match=str(status)),
    ):
        fsspec.filesystem("tffs", endpoint_url=server.url, token="secret").cat("bucket/f")
    assert other.seen == []


def test_a_signed_url_names_the_object_and_its_signer(gcs, issuer):
    gcs.token = None
    gcs.put("bucket", "a b#c", b"signed")
    url = connect(gcs, issuer.key).sign("bucket/a b#c", expiration=60)
    query = dict(urllib.parse.parse_qsl(urllib.parse.urlsplit(url).query))
    assert (query["X-Goog-Expires"], len(query["X-Goog-Signature"])) == ("60", 512)
    assert url.startswith(gcs.url) and query["X-Goog-Credential"].startswith("robot@")
    with urllib.request.urlopen(url) as reply:
        assert reply.read() == b"signed"
    with pytest.raises(errors.FailedPreconditionError, match="service account"):
        connect(gcs, "anon").sign("bucket/f")

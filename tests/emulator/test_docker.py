"""What can be checked of the image, the compose file and the container class without an engine."""

import json
import os
import re
import shutil
import subprocess
import sys
import threading
import venv
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.emulator.process import running

REPOSITORY = Path(__file__).resolve().parents[2]
HEALTHCHECK = (sys.executable, "-m", "tffs_emulator.healthcheck")


def instructions(keyword):
    text = (REPOSITORY / "server/Dockerfile").read_text().replace("\\\n", "")
    return re.findall(rf"^{keyword} (.*)", text, re.MULTILINE)


def test_the_health_check_follows_the_server(tmp_path):
    env = os.environ | {"TFFS_EMULATOR_URL_FILE": str(tmp_path / "url")}
    assert subprocess.run(HEALTHCHECK, env=env, capture_output=True).returncode == 1
    with running("-port=0", env=env):
        assert subprocess.run(HEALTHCHECK, env=env).returncode == 0


def test_the_image_keeps_the_user_that_can_read_any_mount():
    assert instructions("USER") == []


@pytest.mark.heavy
def test_the_images_commands_work_in_a_clean_environment(tmp_path):
    source, programs = tmp_path / "src", tmp_path / "venv/bin"
    source.mkdir()
    allowed = (REPOSITORY / ".dockerignore").read_text().split()
    for *origins, destination in map(str.split, instructions("COPY")):
        for origin in origins:
            assert f"!{origin}" in allowed
            copy = shutil.copytree if (REPOSITORY / origin).is_dir() else shutil.copy
            copy(REPOSITORY / origin, source / destination)
    venv.create(tmp_path / "venv", with_pip=True)
    env = os.environ | {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}
    (install,) = (command for command in instructions("RUN") if command.startswith("pip "))
    subprocess.run(install, shell=True, cwd=source, env=env, check=True)

    variables = dict(pair.split("=") for pair in " ".join(instructions("ENV")).split())
    assert variables.keys() == {
        "FAKE_GCS_HOST",
        "FAKE_GCS_FILESYSTEM_ROOT",
        "TFFS_EMULATOR_URL_FILE",
    }
    env |= {
        "FAKE_GCS_FILESYSTEM_ROOT": str(tmp_path / "storage"),
        "TFFS_EMULATOR_URL_FILE": str(tmp_path / "url"),
    }
    (tmp_path / "data/bucket").mkdir(parents=True)
    entry_point = json.loads(instructions("ENTRYPOINT")[0])
    check = json.loads(instructions("HEALTHCHECK")[0].partition("CMD")[2])
    for scheme in ("https", "http"):
        flags = ("-scheme", scheme, "-port", 0, "-data", tmp_path / "data")
        with running(*flags, command=entry_point, env=env) as (_, api):
            assert subprocess.run(check, env=env, cwd=tmp_path).returncode == 0
            assert api.upload(scheme, b"x").status == 200
            assert api.download("https").body == b"x"


@pytest.mark.heavy
def test_the_compose_file_publishes_on_loopback_only():
    command = ["docker-compose", "config", "--format", "json"]
    (service,) = json.loads(subprocess.check_output(command, cwd=REPOSITORY))["services"].values()
    assert [(port["host_ip"], port["target"]) for port in service["ports"]] == [("127.0.0.1", 4443)]
    assert [volume["target"] for volume in service["volumes"]] == instructions("VOLUME")
    assert Path(service["build"]["context"], service["build"]["dockerfile"]).is_file()


class Engine(BaseHTTPRequestHandler):
    """As much of Docker's API as starts a container, whose port is that of a running emulator."""

    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = self.path.partition("?")[0]
        self.server.seen[self.command, path.rpartition("/")[2]] = body and json.loads(body)
        ports = {"9/tcp": [{"HostPort": str(self.server.mapped_port)}]}
        container = {
            "Id": "id",
            "ApiVersion": "1.44",
            "State": {"Status": "running"},
            "Config": {"Tty": True},
            "NetworkSettings": {"Ports": ports},
        }
        self.send_response(200)
        self.end_headers()
        is_log = path.endswith("/logs")
        self.wfile.write(b"server started at" if is_log else json.dumps(container).encode())

    do_GET = do_POST = do_DELETE = answer


CONTAINER = """
from tffs_emulator.container import EmulatorContainer

with EmulatorContainer("fsouza/fake-gcs-server", command="-backend memory -port 9") as container:
    print(container.url)
"""


@pytest.mark.heavy
def test_the_container_class_starts_announces_and_removes(emulator, api, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Engine) as engine:
        engine.seen, engine.mapped_port = {}, api.connection.port
        threading.Thread(target=engine.serve_forever).start()
        env = {
            "HOME": str(tmp_path),
            "PYTHONPATH": os.environ.get("PYTHONPATH", ""),
            "DOCKER_HOST": f"tcp://127.0.0.1:{engine.server_port}",
            "TESTCONTAINERS_RYUK_DISABLED": "true",
            "TESTCONTAINERS_CONNECTION_MODE": "docker_host",
            "TESTCONTAINERS_HOST_OVERRIDE": "127.0.0.1",
        }
        try:
            url = subprocess.check_output([sys.executable, "-c", CONTAINER], env=env, text=True)
        finally:
            engine.shutdown()
    created = engine.seen["POST", "create"]
    assert (created["Image"], list(created["ExposedPorts"])) == (
        "fsouza/fake-gcs-server",
        ["9/tcp"],
    )
    assert created["Cmd"] == ["-scheme", "http", "-backend", "memory", "-port", "9"]
    assert url.strip() == emulator.url and ("DELETE", "id") in engine.seen
    assert api.upload("a", b"", {"Host": "inside:4443"}).json["selfLink"].startswith(emulator.url)

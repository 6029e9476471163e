"""Google's Node, Go and Ruby clients. Each test is skipped where its client is not installed."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from tffs_emulator import Fault

pytestmark = pytest.mark.heavy

PROGRAMS = Path(__file__).parent / "programs"
DEBIAN_GO_LIBRARIES = Path("/usr/share/gocode")


def require(program, *probe, advice):
    if (
        not shutil.which(program)
        or subprocess.run([program, *probe], capture_output=True).returncode
    ):
        pytest.skip(advice)


def assert_finished(emulator, by):
    assert emulator.names("bucket") == ["done"] and emulator.get("bucket", "done") == by


@pytest.mark.parametrize("pointed_by", ["apiEndpoint", "STORAGE_EMULATOR_HOST"])
def test_node(emulator, run, pointed_by):
    advice = "npm install @google-cloud/storage, and set NODE_PATH to its node_modules"
    require("node", "-e", "require.resolve('@google-cloud/storage')", advice=advice)
    command = ["node", PROGRAMS / "client.js"]
    if pointed_by == "apiEndpoint":
        command = ["env", "-u", "STORAGE_EMULATOR_HOST", *command, emulator.url]
    run(*command, NODE_PATH=os.environ.get("NODE_PATH", ""))
    assert_finished(emulator, b"node")


def test_ruby(emulator, run):
    advice = "apt-get install ruby-google-api-client"
    require("ruby", "-e", "gem 'google-api-client'", advice=advice)
    emulator.inject(Fault("status", call="upload_chunk"))
    run("ruby", PROGRAMS / "client.rb", emulator.url)
    assert_finished(emulator, b"ruby")
    assert emulator.faults_fired == 1


def test_go(emulator, run, tmp_path):
    if not shutil.which("go") or not (DEBIAN_GO_LIBRARIES / "src/cloud.google.com/go").is_dir():
        pytest.skip("apt-get install golang-go golang-google-cloud-dev")
    offline = {"GO111MODULE": "off", "GOPATH": str(DEBIAN_GO_LIBRARIES), "CGO_ENABLED": "0"}
    build = ["go", "build", "-o", tmp_path / "client", PROGRAMS / "client.go"]
    subprocess.run(build, env=os.environ | offline, check=True)
    # Older releases of the client take the variable only without a scheme.
    run(tmp_path / "client", emulator.url, STORAGE_EMULATOR_HOST=emulator.url.partition("//")[2])
    assert_finished(emulator, b"go")

"""A clean environment outside the checkout."""

import os
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(900)]

PROJECT = Path(__file__).resolve().parents[2]
MAIN_JOB = """
import fsspec, numpy, tffs
assert "site-packages" in tffs.__file__
tffs.save("gs://bucket/m.safetensors", {"w": numpy.arange(5)})
print(tffs.load("gs://bucket/m.safetensors")["w"], fsspec.filesystem("tffs").ls("bucket"))
"""


def run(folder, *command, check=True):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert (done.returncode == 0) == check, done.stdout + done.stderr
    return done.stdout if check else done.stderr


def install(folder, requirement):
    venv.create(folder / "env")
    python = folder / "env/bin/python"
    run(folder, sys.executable, "-m", "pip", "--python", python, "install", requirement)
    assert run(folder, python, "-c", MAIN_JOB) == "[0 1 2 3 4] ['bucket/m.safetensors']\n"
    return python


def test_from_a_wheel_without_extras(gcs, tmp_path):
    run(tmp_path, sys.executable, "-m", "build", "--outdir", tmp_path, PROJECT)
    (wheel,) = tmp_path.glob("*.whl")
    assert {"tffs/py.typed", "tffs_emulator/py.typed"} <= set(zipfile.ZipFile(wheel).namelist())
    python = install(tmp_path, wheel)
    assert "w " in run(tmp_path, python.with_name("tffs"), "inspect", "gs://bucket/m.safetensors")

    load = "import tffs; tffs.load('gs://bucket/m.safetensors', framework={!r})"
    needs = [
        ("torch", [python, "-c", load.format("torch")]),
        ("jax", [python, "-c", load.format("jax")]),
        ("torch", [python, "-c", "import tffs.integrations.torch_distributed"]),
        ("jax", [python, "-c", "import tffs.integrations.jax as it; it.load_sharded('m', {})"]),
        ("aiohttp", [python.with_name("tffs-emulator")]),
        ("aiohttp", [python, "-c", "import tffs_emulator; tffs_emulator.Emulator().start()"]),
    ]
    for dependency, command in needs:
        complaint = run(tmp_path, *command, check=False)
        assert dependency in complaint.splitlines()[-1] and "tffs[" not in complaint


def test_from_a_git_url(gcs, tmp_path):
    python = install(tmp_path, f"git+{PROJECT.as_uri()}")
    assert run(tmp_path, python.with_name("tffs"), "ls", "gs://bucket") == (
        "gs://bucket/m.safetensors\n"
    )

"""The standard library, numpy, pyarrow and fsspec's own wrappers, on our files."""

import io
import logging
import subprocess
import sys
import tarfile
import zipfile

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet
import pytest

import tffs
from tests.support import MIB, calls, downloaded, noise, run_python

MEMBERS = {"a.bin": noise(MIB), "folder/b.txt": b"text", "empty": b""}


def write_zip(url):
    with tffs.open(url, "wb") as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in MEMBERS.items():
            archive.writestr(name, data)


def test_zipfile(url):
    write_zip(f"{url}/a.zip")
    with tffs.open(f"{url}/a.zip") as file, zipfile.ZipFile(file) as archive:
        assert {name: archive.read(name) for name in archive.namelist()} == MEMBERS


@pytest.mark.parametrize("kind", [":", ":gz", "|", "|gz"])
def test_tarfile(url, kind):
    with tffs.open(f"{url}/a", "wb") as file, tarfile.open(None, "w" + kind, file) as archive:
        for name, data in MEMBERS.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    with tffs.open(f"{url}/a") as file, tarfile.open(None, "r" + kind, file) as archive:
        assert {it.name: archive.extractfile(it).read() for it in archive} == MEMBERS


def test_numpy(url):
    array = np.arange(300_000).reshape(300, -1)
    with tffs.open(f"{url}/a.npz", "wb") as file:
        np.savez(file, first=array, second=array.T)
    with tffs.open(f"{url}/a.npz") as file:
        assert np.array_equal(np.load(file)["second"], array.T)
    with tffs.open(f"{url}/a.npy", "wb") as file:
        np.save(file, array)
    with tffs.open(f"{url}/a.npy") as file:
        assert np.array_equal(np.load(file), array)


def test_a_zip_chain_reads_and_writes(url):
    write_zip(f"{url}/a.zip")
    with fsspec.open(f"zip://folder/b.txt::{url}/a.zip", "rt") as file:
        assert file.read() == "text"
    # The zip filesystem closes a file that it opened itself only when it is collected.
    with tffs.open(f"{url}/new.zip", "wb") as file:
        archive = fsspec.filesystem("zip", fo=file, mode="w")
        archive.pipe("inner", b"data")
        archive.close()
    with fsspec.open(f"zip://inner::{url}/new.zip") as file:
        assert file.read() == b"data"


@pytest.mark.parametrize("cache", ["simplecache", "filecache"])
def test_a_caching_chain_downloads_once(gcs, tmp_path, cache):
    options = {cache: {"cache_storage": str(tmp_path)}}
    with fsspec.open(f"{cache}::tffs://bucket/a/f", "wb", **options) as file:
        file.write(noise(MIB))
    assert gcs.get("bucket", "a/f") == noise(MIB)
    gcs.put("bucket", "other", noise(MIB, 1))
    for _ in range(3):
        with fsspec.open(f"{cache}::tffs://bucket/other", **options) as file:
            assert file.read() == noise(MIB, 1)
    assert downloaded(gcs) == MIB


def test_a_block_cache_on_disk_fetches_each_block_once(gcs, tmp_path):
    gcs.put("bucket", "f", content := noise(12 * MIB))
    options = {"blockcache": {"cache_storage": str(tmp_path)}}
    for _ in range(2):
        with fsspec.open("blockcache::tffs://bucket/f", **options) as file:
            file.seek(11 * MIB)
            assert file.read() == content[11 * MIB :]
    assert downloaded(gcs) == 2 * MIB


def test_a_mapper(url):
    mapper = fsspec.get_mapper(f"{url}/store")
    mapper.setitems({"a/1": b"one", "b": b"two"})
    del mapper["b"]
    assert (dict(mapper), mapper.get("b"), "a" in mapper) == ({"a/1": b"one"}, None, False)
    assert mapper.getitems(["a/1", "b"], on_error="omit") == {"a/1": b"one"}


def test_a_partitioned_pyarrow_dataset(url, fs):
    table = pa.table({"value": range(9000), "part": ["x", "y z", "é"] * 3000})
    path, layout = fs._strip_protocol(f"{url}/data"), {"filesystem": fs, "format": "parquet"}
    pyarrow.dataset.write_dataset(
        table, path, partitioning=["part"], partitioning_flavor="hive", **layout
    )
    dataset = pyarrow.dataset.dataset(path, partitioning="hive", **layout)
    assert dataset.to_table().sort_by("value") == table
    assert dataset.count_rows(pyarrow.dataset.field("part") == "y z") == 3000


def test_a_parquet_column_costs_about_its_own_bytes(gcs, fs):
    columns = np.random.default_rng(0).random((20, 200_000))
    table = pa.table({f"c{number}": column for number, column in enumerate(columns)})
    pyarrow.parquet.write_table(table, "bucket/t", filesystem=fs, use_dictionary=False)
    found = pyarrow.parquet.read_table("bucket/t", filesystem=fs, columns=["c7"])
    assert found["c7"] == table["c7"]
    assert downloaded(gcs) < columns[7].nbytes + MIB and len(calls(gcs, "download")) < 8


def test_logging_to_a_file_that_tail_follows(url):
    with tffs.open(log := f"{url}/train.log", "a") as file:
        logger = logging.Logger("train")
        logger.addHandler(logging.StreamHandler(file))
        logger.info("begun")
        file.sync()
        command = [sys.executable, "-m", "tffs", "tail", "-f", log]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as tail:
            try:
                assert tail.stdout.readline() == "begun\n"
                for step in range(50):
                    logger.info("step %d", step)
                assert [next(tail.stdout) for _ in range(50)] == [f"step {n}\n" for n in range(50)]
            finally:
                tail.kill()


def test_fsspecs_variables_set_options(monkeypatch):
    variables = {"APPEND_CLOSE_WAITS": "False", "CONCURRENCY": "4", "REQUESTER_PAYS": "mine"}
    for name, text in variables.items():
        monkeypatch.setenv(f"FSSPEC_TFFS_{name}", text)
    printed = run_python("""
        import fsspec
        it = fsspec.filesystem("tffs")._storage.options
        print([it.append_close_waits, it.concurrency, it.requester_pays])
    """)
    assert printed == "[False, 4, 'mine']\n"

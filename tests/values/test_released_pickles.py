"""Pickles that release 99be19b wrote, with placeholders for its server, generation and file."""

import base64
import json
import pickle
from pathlib import Path

import numpy as np
import pytest

import tffs
from tffs import errors, gfile

PICKLES = json.loads(Path(__file__).with_name("released_pickles.json").read_text())


@pytest.fixture
def released(gcs, tmp_path):
    (file := tmp_path / "f").write_bytes(b"one\ntwo\n")
    generation = gcs.put("bucket", "f", b"one\ntwo\n")["generation"]

    def pickled_text(text):
        return len(text.encode()).to_bytes(4, "little") + text.encode()

    def load(name):
        data = base64.b64decode(PICKLES[name])
        for mark, text in {"ENDPOINT": gcs.url, "GENERATION": generation, "FILE": file}.items():
            data = data.replace(pickled_text(mark), pickled_text(str(text)))
        return pickle.loads(data)

    return load


@pytest.mark.parametrize(
    ("name", "rest"),
    [("remote", b"two\n"), ("local", b"two\n"), ("text", "two\n"), ("gfile", "one\ntwo\n")],
)
def test_a_file_reads_on_from_its_position(released, name, rest):
    with released(name) as file:
        assert file.read() == rest


def test_filesystems_keep_their_options(released):
    assert released("fs").storage_options == {"retry_timeout": 7}
    assert released("fs").cat_file("bucket/f") == released("gcsfs").cat_file("bucket/f")
    with released("open_file") as file:
        assert file.read() == b"one\ntwo\n"
    assert released("options") == tffs.Options(concurrency=3, stat_cache_max_entries=5)


@pytest.mark.heavy
def test_a_path_still_opens(released):
    assert released("path").read_text() == "one\ntwo\n"


@pytest.mark.parametrize(
    ("name", "kind", "text"),
    [
        ("missing", errors.NotFoundError, "gs://bucket/none"),
        ("closed", ValueError, "closed"),
        ("unknown", KeyError, "nope"),
    ],
)
def test_errors_keep_their_kind_and_message(released, name, kind, text):
    error = released(name)
    assert isinstance(error, kind) and isinstance(error, errors.StatusError)
    assert text in str(error) and error.reason == ""


def test_values_come_back(released):
    assert np.asarray(released("tensor")).tolist() == [0, 1, 2]
    assert released("stat").length == 8
    assert "'b'" in repr(released("loaded")) and "VerifyReport" in repr(released("verified"))
    assert {tffs.open, tffs.follow, tffs.load, tffs.save, gfile.exists} < set(released("functions"))


def test_a_manager_takes_further_steps(released):
    manager = released("manager")
    manager.save(1, {"w": np.ones(2)})
    assert tffs.CheckpointManager("gs://bucket/run").load(1)["w"].tolist() == [1, 1]


def test_the_former_package_still_imports():
    from tffs.tensors import Checkpoint, LoadReport, load, save

    assert (Checkpoint, load, save) == (tffs.Checkpoint, tffs.load, tffs.save)
    assert LoadReport.__name__ == "LoadReport"

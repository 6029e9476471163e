"""Readers take lines ahead of their callers, and must still behave as the built-ins do."""

import gzip
import io
import itertools
import pickle
import random

import pytest

import tffs

LINES = [f"line {number}\n" for number in range(5000)]
DATA = "".join(LINES).encode()


@pytest.mark.parametrize("newline", [None, "", "\n", "\r\n"])
@pytest.mark.parametrize(
    ("encoding", "compression"), [("utf-8", None), ("utf-16", "gzip"), ("shift_jis", None)]
)
def test_any_mix_of_calls_reads_as_the_built_in_does(tmp_path, newline, encoding, compression):
    dice = random.Random(0)
    data = "".join(dice.choices(["あ", "bcd" * 5, "\n", "\r\n", "\r"], k=20_000)).encode(encoding)
    (tmp_path / "f").write_bytes(gzip.compress(data, 1) if compression else data)
    options = {"encoding": encoding, "newline": newline}
    for _ in range(4):
        with tffs.open(tmp_path / "f", "r", compression=compression, **options) as ours:
            theirs, places = io.TextIOWrapper(io.BytesIO(data), **options), [(0, 0)]
            for _ in range(6):
                for _ in range(dice.choice([1, 40, 1000])):
                    assert next(ours, "") == theirs.readline()
                match dice.choice(["read", "readline", "tell", "seek"]):
                    case "tell":
                        places.append((ours.tell(), theirs.tell()))
                    case "seek":
                        for file, place in zip((ours, theirs), dice.choice(places), strict=True):
                            file.seek(place)
                    case name:
                        assert getattr(ours, name)(3) == getattr(theirs, name)(3)
            assert ours.read() == theirs.read()


def test_a_compressed_binary_file_takes_any_mix_of_calls_too(tmp_path):
    (tmp_path / "f").write_bytes(gzip.compress(DATA))
    dice, theirs = random.Random(0), io.BytesIO(DATA)
    calls = [("readline",), ("__next__",), ("readline", 4), ("read", 25), ("tell",), ("seek", 0, 1)]
    with tffs.open(tmp_path / "f", compression="gzip") as ours:
        for name, *arguments in [*dice.choices(calls, k=3000), ("seek", 5), ("readlines",)]:
            assert getattr(ours, name)(*arguments) == getattr(theirs, name)(*arguments)


def test_in_a_run_of_lines_it_pickles_at_its_place_and_closes_for_good(tmp_path):
    (tmp_path / "f").write_bytes(DATA)
    with tffs.open(tmp_path / "f", "r") as file, tffs.open(tmp_path / "f", "r") as other:
        assert list(itertools.islice(file, 100)) == list(itertools.islice(other, 100))
        with pickle.loads(pickle.dumps(file)) as copy:
            assert list(copy) == LINES[100:]
    with pytest.raises(ValueError, match="closed"):
        next(other)


@pytest.mark.parametrize(
    ("data", "compression", "error"),
    [(DATA + b"\xff", None, UnicodeError), (gzip.compress(DATA)[:-8], "gzip", EOFError)],
    ids=["bad byte", "cut short"],
)
def test_the_lines_before_a_fault_come_first(tmp_path, data, compression, error):
    (tmp_path / "f").write_bytes(data)
    found = []
    with tffs.open(tmp_path / "f", "r", compression=compression) as file, pytest.raises(error):
        found.extend(file)
    assert found == LINES[: len(found)]
    assert len("".join(LINES[len(found) :])) < io.DEFAULT_BUFFER_SIZE

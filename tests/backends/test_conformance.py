"""The promises of the Backend protocol, on both backends."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import MIB, noise
from tffs import errors, gfile
from tffs.core import paths
from tffs.core.backend import ABSENT, WriteOptions
from tffs.runtime.random_access import Read, read_all
from tffs.storage import get_storage


@pytest.fixture
def backend(root):
    return get_storage().backend(root)


def write(backend, url, data, options=None):
    with backend.open_writable(url, options) as file:
        file.write(data)


def read(backend, url):
    with backend.open_random_access(url) as file:
        return file.read(0, file.size)


def append(backend, url, data):
    with backend.open_appendable(url) as file:
        file.write(data)


PLACES = ("missing", "no/parent", "file", "dir", "file/under")
OPERATIONS = {
    "write": lambda backend, url: write(backend, url, b"new"),
    "append": lambda backend, url: append(backend, url, b"new"),
    "read": lambda _, url: gfile.GFile(url).close(),
    "map": lambda backend, url: backend.open_random_access(url, known=backend.stat(url)).close(),
    "create dir": lambda backend, url: backend.create_dir(url),
    "create dirs": lambda backend, url: backend.create_dirs(url),
    "delete file": lambda backend, url: backend.delete_file(url),
    "delete dir": lambda backend, url: backend.delete_dir(url),
    "stat": lambda backend, url: backend.stat(url),
    "list": lambda backend, url: list(backend.list(url)),
    "copy from": lambda _, url: gfile.copy(url, url.split("/in/")[0] + "/copy"),
    "copy to": lambda _, url: gfile.copy(url.split("/in/")[0] + "/other", url, True),
    "rename to": lambda _, url: gfile.rename(url.split("/in/")[0] + "/other", url, True),
}
# By place: on POSIX, and on GCS, which never checks a parent.
STATUSES = {
    "write": ("OK NF OK FP FP", "OK OK OK OK OK"),
    "append": ("OK NF OK FP FP", "OK OK OK OK OK"),
    "read": ("NF NF OK FP FP", "NF NF OK FP NF"),
    "map": ("NF NF OK FP FP", "NF NF OK FP NF"),
    "create dir": ("OK NF AE AE FP", "OK OK AE AE OK"),
    "create dirs": ("OK OK FP OK FP", "OK OK FP OK OK"),
    "delete file": ("NF NF OK FP FP", "NF NF OK FP NF"),
    "delete dir": ("NF NF FP FP FP", "OK OK FP FP OK"),
    "stat": ("NF NF OK OK FP", "NF NF OK OK NF"),
    "list": ("NF NF FP OK FP", "NF NF FP OK NF"),
    "copy from": ("NF NF OK FP FP", "NF NF OK FP NF"),
    "copy to": ("OK NF OK FP FP", "OK OK OK FP OK"),
    "rename to": ("OK NF OK FP FP", "OK OK OK FP OK"),
}
SHORT = {"NOT_FOUND": "NF", "FAILED_PRECONDITION": "FP", "ALREADY_EXISTS": "AE"}


@pytest.mark.parametrize("operation", OPERATIONS)
def test_the_status_table(backend, root, operation):
    found = []
    for number, place in enumerate(PLACES):
        scene = f"{root}/{number}"
        backend.create_dirs(f"{scene}/in/dir")
        for name in ("in/file", "in/dir/child", "other"):
            write(backend, f"{scene}/{name}", b"data")
        try:
            OPERATIONS[operation](backend, f"{scene}/in/{place}")
            found.append("OK")
        except errors.StatusError as error:
            assert f"{scene}/in/" in str(error)
            found.append(SHORT[error.code.name])
    assert " ".join(found) == STATUSES[operation][paths.is_gcs(root)]


def test_a_read_past_the_end_is_out_of_range_and_delivers_the_bytes(backend, root):
    write(backend, f"{root}/f", b"0123456789")
    with backend.open_random_access(f"{root}/f") as file:
        assert (file.read(0, 6), file.read(0, 10), file.read(99, 0)) == (
            b"012345",
            b"0123456789",
            b"",
        )
        for offset, expected in [(6, b"6789"), (10, b""), (50, b"")]:
            with pytest.raises(errors.OutOfRangeError) as caught:
                file.read(offset, 6)
            assert caught.value.data == expected
        buffer = bytearray(b"......")
        with pytest.raises(errors.OutOfRangeError) as caught:
            file.read_into(6, memoryview(buffer))
        assert (caught.value.count, buffer) == (4, b"6789..")


def test_threads_share_a_file(backend, root):
    write(backend, f"{root}/f", data := noise(MIB))
    with backend.open_random_access(f"{root}/f") as file, ThreadPoolExecutor(8) as pool:
        assert b"".join(pool.map(file.read, range(0, MIB, 16384), [16384] * 64)) == data


def test_one_call_fills_scattered_and_overlapping_buffers(backend, root):
    write(backend, f"{root}/f", data := noise(40 * MIB))
    spans = [(0, 10), (5, 100), (30 * MIB, 10 * MIB), (200, 20 * MIB), (7, 0)]
    with backend.open_random_access(f"{root}/f", head=64) as file:
        reads = [Read(file, offset, memoryview(bytearray(size))) for offset, size in spans]
        read_all(reads)
    assert all(it.buffer == data[it.offset : it.offset + len(it.buffer)] for it in reads)


def test_a_memory_region_is_read_only_and_never_empty(backend, root):
    write(backend, f"{root}/f", b"data")
    write(backend, f"{root}/empty", b"")
    with backend.open_random_access(f"{root}/f") as file:
        region = file.memory_map()
    assert (region, region.readonly) == (b"data", True)
    with backend.open_random_access(f"{root}/empty") as file, pytest.raises(ValueError):
        file.memory_map()


def test_write_then_append_round_trips_and_tells(backend, root):
    with backend.open_writable(f"{root}/f") as file:
        assert file.tell() == 0
        file.write(b"asdf")
        assert file.tell() == 4
    with backend.open_appendable(f"{root}/f") as file:
        file.write(b"qwer")
        assert file.tell() == 8
    assert read(backend, f"{root}/f") == b"asdfqwer"


def test_a_version_condition_holds(backend, root):
    url = f"{root}/f"
    write(backend, url, b"1", WriteOptions(ABSENT))
    first = backend.stat(url).version
    write(backend, url, b"22", WriteOptions(first))
    with pytest.raises(errors.FailedPreconditionError):
        write(backend, url, b"3", WriteOptions(first))
    with pytest.raises(errors.AlreadyExistsError):
        write(backend, url, b"3", WriteOptions(ABSENT))
    assert read(backend, url) == b"22"


def test_copy_and_rename_can_refuse_to_overwrite(backend, root):
    write(backend, f"{root}/a", b"a")
    write(backend, f"{root}/b", b"b")
    for operation in (backend.copy, backend.rename):
        with pytest.raises(errors.AlreadyExistsError):
            operation(backend.stat(f"{root}/a"), f"{root}/b", overwrite=False)
    assert (read(backend, f"{root}/a"), read(backend, f"{root}/b")) == (b"a", b"b")


def test_a_moved_source_that_has_changed_is_kept(backend, root):
    write(backend, f"{root}/f", b"copied")
    copied = backend.stat(f"{root}/f")
    append(backend, f"{root}/f", b" and more")
    with pytest.raises(errors.AbortedError):
        backend.delete_moved(copied)
    assert read(backend, f"{root}/f") == b"copied and more"

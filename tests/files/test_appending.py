import gc
import gzip
import queue
import threading

import pytest

import tffs
from tests.support import MIB, eventually, noise, run_python, start_python


def test_appends_create_and_then_add(root, fs):
    tffs.open(url := f"{root}/log", "ab").close()
    assert fs.cat_file(url) == b""
    for piece in (b"one", noise(20 * MIB), b"two"):
        with tffs.open(url, "ab") as file:
            file.write(piece)
    assert fs.cat_file(url) == b"one" + noise(20 * MIB) + b"two"


def test_a_flushed_record_appears_without_a_close(root, fs):
    with tffs.open(url := f"{root}/log", "a") as file:
        file.write("record\n")
        file.flush()
        eventually(lambda: fs.exists(url) and fs.cat_file(url) == b"record\n")


@pytest.mark.parametrize("failure", [KeyError, KeyboardInterrupt])
def test_what_was_written_before_an_exception_is_kept(root, fs, failure):
    with pytest.raises(failure), tffs.open(url := f"{root}/log", "a") as file:
        file.write("last words")
        raise failure
    eventually(lambda: fs.exists(url) and fs.cat_file(url) == b"last words")


def test_a_forgotten_append_is_kept(root, fs):
    with pytest.warns(ResourceWarning):
        tffs.open(url := f"{root}/log", "a").write("kept")
        gc.collect()
    eventually(lambda: fs.exists(url) and fs.cat_file(url) == b"kept")


@pytest.mark.parametrize(
    "ending",
    [
        "log()",
        "log(); file.write('')",
        "atexit.register(log)",
        "child = multiprocessing.get_context('fork').Process(target=log); child.start()",
    ],
)
def test_exit_loses_no_flushed_append(root, fs, ending):
    program = f"""
        import atexit, multiprocessing, sys, tffs
        def log():
            global file
            file = tffs.open(sys.argv[1], "a")
            for number in range(5):
                file.write(str(number))
                file.flush()
        {ending}
    """
    run_python(program, f"{root}/log")
    assert fs.cat_file(f"{root}/log") == b"01234"


def test_exit_keeps_an_unflushed_append_too(root, fs):
    run_python("import sys, tffs; f = tffs.open(sys.argv[1], 'a'); f.write('end')", f"{root}/log")
    assert fs.cat_file(f"{root}/log") == b"end"


@pytest.mark.parametrize("compression", ["", "gzip"])
def test_records_of_several_processes_land_once_whole_and_in_order(root, fs, compression):
    program = """
        import sys, tffs
        with tffs.open(sys.argv[1], "a", compression=sys.argv[3] or None) as file:
            for number in range(30):
                file.write(f"{sys.argv[2]} {number} {'.' * 5000}\\n")
                file.sync() if number % 3 == 0 else file.flush()
    """
    writers = [start_python(program, f"{root}/log", name, compression) for name in "abcd"]
    assert [writer.communicate()[1] for writer in writers] == [""] * 4
    lines = (gzip.decompress if compression else bytes)(fs.cat_file(f"{root}/log")).splitlines()
    assert len(lines) == 120
    for name in "abcd":
        expected = [f"{name} {number} {'.' * 5000}".encode() for number in range(30)]
        assert [line for line in lines if line.startswith(name.encode())] == expected


def test_a_rotated_log_starts_anew(root, fs):
    with tffs.open(f"{root}/log", "ab") as file:
        file.write(b"before")
        file.sync()
        fs.mv(f"{root}/log", f"{root}/log.1")
        file.write(b"after")
    assert (fs.cat_file(f"{root}/log.1"), fs.cat_file(f"{root}/log")) == (b"before", b"after")


def test_a_file_can_be_read_while_it_is_appended_to(root, fs):
    fs.pipe_file(url := f"{root}/log", data := noise(6 * MIB))
    received = b""
    with tffs.open(url) as reader, tffs.open(url, "ab") as writer:
        for _ in range(6):
            writer.write(b"more")
            writer.sync()
            received += reader.read(MIB)
    assert received == data


class Follower:
    def __init__(self, url, **options):
        self._pieces, self._queue = tffs.follow(url, interval=0.02, **options), queue.Queue()

    def take(self, size):
        def read():
            data = b""
            while len(data) < size:
                data += next(self._pieces)
            self._queue.put(data)

        threading.Thread(target=read, daemon=True).start()
        return self._queue.get(timeout=20)


def test_follow_yields_growth_and_notices_replacement(root, fs, caplog):
    fs.pipe_file(url := f"{root}/log", b"first ")
    follower = Follower(url)
    assert follower.take(6) == b"first "
    with tffs.open(url, "ab") as file:
        file.write(b"second")
    assert (follower.take(6), caplog.text) == (b"second", "")
    for content in (b"short", b"a replacement that is longer"):
        fs.pipe_file(url, content)
        assert follower.take(len(content)) == content
    assert "was replaced" in caplog.text
    fs.rm(url)
    threading.Timer(0.2, fs.pipe_file, (url, b"back")).start()
    assert follower.take(4) == b"back"


def test_follow_can_start_near_the_end(root, fs):
    fs.pipe_file(f"{root}/log", b"0123456789")
    assert Follower(f"{root}/log", start=-3).take(3) == b"789"
    with pytest.raises(FileNotFoundError):
        next(tffs.follow(f"{root}/missing"))


def test_follow_notices_a_local_file_that_was_emptied_and_refilled(tmp_path):
    (path := tmp_path / "log").write_bytes(b"old")
    follower = Follower(path)
    assert follower.take(3) == b"old"
    path.write_bytes(b"longer than before")
    assert follower.take(18) == b"longer than before"

"""Threads, signal handlers, Ctrl-C and forks meet one file, and each record is there once."""

import gzip
import itertools
import os
import random
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import tffs
from tests.support import run_python

KINDS = [("ab", None), ("a", None), ("a", "gzip"), ("wb", None), ("w", None), ("w", "gzip")]


@pytest.fixture(autouse=True)
def busy_switching():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def lines_of(fs, url, compression=None):
    return (gzip.decompress if compression else bytes)(fs.cat_file(url)).decode().splitlines()


def assert_each_in_order(found, accepted):
    for name, lines in accepted.items():
        assert [line for line in found if line.startswith(f"{name} ")] == lines
    assert len(found) == sum(map(len, accepted.values()))


@pytest.mark.parametrize(("mode", "compression"), KINDS)
def test_threads_write_flush_sync_and_close_one_file(root, fs, mode, compression):
    file = tffs.open(f"{root}/f", mode, compression=compression)

    def work(seed):
        dice, accepted = random.Random(seed), []
        with suppress(ValueError):  # Another thread has closed it.
            for number in range(2000):
                size = 1_100_000 if dice.random() < 0.001 else dice.randrange(200)
                line = f"{seed} {number} {'.' * size}"
                file.write(f"{line}\n".encode() if "b" in mode else f"{line}\n")
                accepted.append(line)
                if (roll := dice.random()) < 0.05:
                    file.sync() if roll < 0.002 else file.flush()
        file.close()
        return accepted, lines_of(fs, f"{root}/f", compression)

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, range(4)))
    accepted = {seed: lines for seed, (lines, _) in enumerate(results)}
    assert max(map(len, accepted.values())) == 2000
    for _, found in results:  # No thread's close returned before all was stored.
        assert_each_in_order(found, accepted)


def test_threads_share_a_file_that_can_be_edited(tmp_path):
    with tffs.open(tmp_path / "f", "w+b") as file:

        def work(seed):
            dice = random.Random(seed)
            for number in range(1000):
                file.write(f"{seed} {number}\n".encode())
                dice.choice([file.tell, file.flush, file.read, lambda: file.seek(0, 2)])()

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(4)))
    expected = {seed: [f"{seed} {number}" for number in range(1000)] for seed in range(4)}
    assert_each_in_order((tmp_path / "f").read_text().splitlines(), expected)


@pytest.mark.parametrize(("mode", "compression"), [("r", None), ("r", "gzip"), ("rb", "gzip")])
def test_threads_read_each_line_once(root, fs, mode, compression):
    dice = random.Random(0)
    lines = [f"{number} {'é' * dice.randrange(60)}\n" for number in range(8000)]
    fs.pipe_file(f"{root}/f", (gzip.compress if compression else bytes)("".join(lines).encode()))
    together = threading.Barrier(4)

    def read(_):
        together.wait()
        return [line.decode() if "b" in mode else line for line in file]

    with (
        tffs.open(f"{root}/f", mode, compression=compression) as file,
        ThreadPoolExecutor(4) as pool,
    ):
        shares = list(pool.map(read, range(4)))
    assert sorted(line for share in shares for line in share) == sorted(lines)


def numbered_lines(fs, url, mode, compression, count):
    lines = [f"{number} é{'.' * (number % 90)}\n" for number in range(count)]
    data = "".join(lines).encode()
    fs.pipe_file(url, gzip.compress(data, 1) if compression else data)
    return [line.encode() for line in lines] if "b" in mode else lines


@pytest.mark.parametrize(("mode", "compression"), [("r", None), ("r", "gzip"), ("rb", "gzip")])
def test_reading_goes_on_after_ctrl_c_with_whole_lines(root, fs, mode, compression):
    lines = numbered_lines(fs, f"{root}/f", mode, compression, 10_000)
    dice, found, interruptions = random.Random(0), [], 0
    # pytest-timeout has SIGALRM.
    before = signal.signal(signal.SIGPROF, signal.default_int_handler)
    try:
        while interruptions < 3:
            with tffs.open(f"{root}/f", mode, compression=compression) as file:
                found = [file.readline()]
                try:
                    signal.setitimer(signal.ITIMER_PROF, dice.uniform(0.0001, 0.002))
                    found.extend(file)
                    signal.setitimer(signal.ITIMER_PROF, 0)
                except KeyboardInterrupt:
                    interruptions += 1
                rest = list(file)
            # As with any call, Ctrl-C may come just after a line was returned.
            assert found == lines[: len(found)]
            assert rest in (lines[len(found) :], lines[len(found) + 1 :])
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(("mode", "compression"), [("rb", None), ("r", None), ("r", "gzip")])
def test_a_forked_reader_and_its_parent_each_keep_their_place(tmp_path, fs, mode, compression):
    lines = numbered_lines(fs, f"{tmp_path}/f", mode, compression, 20_000)
    with tffs.open(tmp_path / "f", mode, compression=compression) as file:
        assert list(itertools.islice(file, 100)) == lines[:100]
        if not (child := os.fork()):
            try:
                os._exit(list(file) != lines[100:])
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
        assert list(file) == lines[100:]


@pytest.mark.parametrize(("mode", "compression"), [("a", ""), ("a", "gzip"), ("w", "")])
def test_a_signal_handler_writes_to_the_file_that_it_interrupted(root, fs, mode, compression):
    program = """
        import faulthandler, random, signal, sys, tffs
        faulthandler.dump_traceback_later(50, exit=True)
        dice, handled, written = random.Random(0), 0, 0
        def handler(*_):
            global handled
            file.write(f"handler {handled}\\n")
            file.sync() if handled % 25 == 0 else file.flush()
            handled += 1
            if handled < 100:
                signal.setitimer(signal.ITIMER_REAL, dice.uniform(0.0002, 0.002))
        with tffs.open(sys.argv[1], sys.argv[2], compression=sys.argv[3] or None) as file:
            signal.signal(signal.SIGALRM, handler)
            signal.setitimer(signal.ITIMER_REAL, 0.001)
            while handled < 100:
                file.write(f"main {written}\\n")
                written += 1
                file.sync() if written % 3000 == 0 else file.flush()
        print(written)
    """
    counts = {"main": int(run_python(program, f"{root}/f", mode, compression)), "handler": 100}
    expected = {name: [f"{name} {n}" for n in range(count)] for name, count in counts.items()}
    assert_each_in_order(lines_of(fs, f"{root}/f", compression), expected)


@pytest.mark.parametrize("compression", ["", "gzip"])
def test_ctrl_c_neither_doubles_nor_loses_a_record_and_exit_comes(root, fs, compression):
    program = """
        import faulthandler, random, signal, sys, tffs
        faulthandler.dump_traceback_later(50, exit=True)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        dice = random.Random(0)
        for number in range(15):
            written = 0
            try:
                url, compression = f"{sys.argv[1]}/{number}", sys.argv[2] or None
                with tffs.open(url, "a", compression=compression) as log:
                    log.write("first\\n")
                    signal.setitimer(signal.ITIMER_REAL, dice.uniform(0.0005, 0.01))
                    while True:
                        log.write(f"{written}\\n")
                        written += 1
                        log.flush()
            except KeyboardInterrupt:
                print(written)
    """
    for number, count in enumerate(map(int, run_python(program, root, compression).split())):
        first, *found = lines_of(fs, f"{root}/{number}", compression)
        assert (first, found) == ("first", [str(it) for it in range(len(found))])
        assert len(found) in (count, count + 1)  # The write that was interrupted may have landed.


@pytest.mark.parametrize("compression", ["", "gzip"])
def test_a_file_that_ctrl_c_hit_is_whole_or_is_not_published(root, fs, compression):
    program = """
        import random, signal, sys, tffs
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        dice = random.Random(0)
        for number in range(8):
            file = tffs.open(f"{sys.argv[1]}/{number}", "w", compression=sys.argv[2] or None)
            written = 0
            try:
                signal.setitimer(signal.ITIMER_REAL, dice.uniform(0.0005, 0.005))
                while True:
                    file.write(f"{written:300000}\\n")
                    written += 1
            except KeyboardInterrupt:
                pass
            try:
                file.close()
                print(written)
            except tffs.errors.AbortedError:
                print(-1)
    """
    for number, count in enumerate(map(int, run_python(program, root, compression).split())):
        if count < 0:
            assert not fs.exists(f"{root}/{number}")
        else:
            found = list(map(int, lines_of(fs, f"{root}/{number}", compression)))
            assert found in (list(range(count)), list(range(count + 1)))


@pytest.mark.parametrize(("mode", "compression"), [("a", ""), ("a", "gzip"), ("w", "gzip")])
def test_children_forked_beside_a_busy_writer_leave_its_file_alone(root, fs, mode, compression):
    program = """
        import os, sys, threading, tffs
        file = tffs.open(sys.argv[1], sys.argv[2], compression=sys.argv[3] or None)
        written, stop = 0, threading.Event()
        def write():
            global written
            while not stop.is_set():
                file.write(f"{written}\\n")
                written += 1
                file.sync() if written % 500 == 1 else file.flush()
        (thread := threading.Thread(target=write, daemon=True)).start()
        for _ in range(3):
            if not (child := os.fork()):
                try:
                    file.write("child\\n")
                except tffs.errors.FailedPreconditionError:
                    file.close()
                    sys.exit(0)
                os._exit(1)
            assert os.waitpid(child, 0)[1] == 0
        stop.set()
        thread.join()
        file.close()
        print(written)
    """
    count = int(run_python(program, f"{root}/f", mode, compression))
    assert lines_of(fs, f"{root}/f", compression) == [str(it) for it in range(count)]

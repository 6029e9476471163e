"""One filesystem, transaction or GFile, shared by threads."""

import asyncio
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import fsspec
import pytest

from tests.support import run_python
from tffs import errors, gfile

THREADS = 4


@pytest.fixture
def in_threads():
    """Runs a function of the thread's number and its seeded generator, with frequent switches."""

    def run(work):
        with ThreadPoolExecutor(THREADS) as pool:
            return list(pool.map(lambda n: work(n, random.Random(n)), range(THREADS)))

    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    yield run
    sys.setswitchinterval(before)


def stored(fs, folder):
    return {name.rpartition("/")[2]: fs.cat_file(name) for name in fs.find(folder)}


def test_threads_share_a_filesystem(root, in_threads):
    fs = fsspec.filesystem("tffs", stat_cache_max_age=60)
    fs.pipe(f"{root}/common/f", bytes(100))

    def work(number, rng):
        folder, model = f"{root}/{number}", {}
        for turn in range(25):
            name, other = rng.sample("abc", 2)
            path, data, action = f"{folder}/{name}", rng.randbytes(9), rng.randrange(6)
            if name not in model or action == 0:
                fs.pipe(path, model.setdefault(name, data))
            elif action == 1:
                with fs.open(path, "ab") as file:
                    file.write(data)
                model[name] += data
            elif action == 2:
                fs.cp(path, f"{folder}/{other}")
                model[other] = model[name]
            elif action == 3:
                fs.mv(path, f"{folder}/{other}")
                model[other] = model.pop(name)
            elif action == 4:
                fs.rm(path)
                del model[name]
            else:
                fs.pipe(f"{root}/common/f", bytes([turn]) * 100)
                fs.invalidate_cache()
                fs.close()
            assert stored(fs, folder) == model
        return len(set(fsspec.filesystem("tffs").cat_file(f"{root}/common/f")))

    assert in_threads(work) == [1] * THREADS


def test_each_thread_has_its_own_transaction(fs, root, in_threads):
    def work(number, rng):
        kept = {}
        for turn in range(8):
            names = [f"{number}-{turn}-{part}" for part in "abc"]
            with suppress(ZeroDivisionError), fs.transaction:
                fs.write_text(f"{root}/{names[0]}", "x")
                fs.pipe({f"{root}/{name}": b"x" for name in names[1:]})
                assert not fs.exists(f"{root}/{names[1]}")
                if rng.random() < 0.5:
                    raise ZeroDivisionError
                kept |= dict.fromkeys(names, b"x")
        return kept.items()

    expected = {name: data for kept in in_threads(work) for name, data in kept}
    assert stored(fs, root) == expected


@pytest.mark.parametrize("fails", [False, True])
def test_workers_join_the_open_transaction(fs, root, in_threads, fails):
    with suppress(ZeroDivisionError), fs.transaction:
        in_threads(lambda n, _: [fs.write_text(f"{root}/{n}-{turn}", "x") for turn in range(5)])
        assert fs.find(root) == []
        if fails:
            raise ZeroDivisionError
    assert len(fs.find(root)) == (0 if fails else 5 * THREADS)


def test_a_file_that_outlasts_the_transaction_is_published_whole(fs, root):
    with ThreadPoolExecutor(1) as other, fs.transaction:
        file = other.submit(fs.open, f"{root}/f", "wb").result()
        file.write(b"half")
    assert not fs.exists(f"{root}/f")
    file.write(b" and half")
    file.close()
    assert fs.cat(f"{root}/f") == b"half and half"


def test_a_write_between_two_strangers_transactions_is_refused(fs, root):
    with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as two:
        for thread in (one, two):
            thread.submit(fs.start_transaction).result()
        with pytest.raises(errors.FailedPreconditionError, match="autocommit=True"):
            fs.pipe(f"{root}/a", b"a")
        fs.pipe(f"{root}/a", b"a", autocommit=True)
        with fs.transaction:
            fs.pipe(f"{root}/b", b"b")
        for thread in (one, two):
            thread.submit(fs.end_transaction).result()
    fs.pipe(f"{root}/c", b"c")
    assert list(stored(fs, root)) == ["a", "b", "c"]


def test_transactions_nest(fs, root):
    with fs.transaction:
        fs.pipe(f"{root}/outer", b"x")
        with pytest.raises(ZeroDivisionError), fs.transaction:
            fs.pipe(f"{root}/inner", b"x")
            raise ZeroDivisionError
        assert fs.find(root) == []
    assert list(stored(fs, root)) == ["outer"]


def test_each_task_has_its_own_transaction(root):
    fs = fsspec.filesystem("tffs", asynchronous=True)

    async def work(name, barrier):
        with suppress(ZeroDivisionError), fs.transaction:
            await barrier.wait()
            await fs._pipe_file(f"{root}/{name}", b"x")
            await barrier.wait()
            if name == "failed":
                raise ZeroDivisionError

    async def both():
        barrier = asyncio.Barrier(2)
        await asyncio.gather(work("kept", barrier), work("failed", barrier))

    asyncio.run(both())
    assert list(stored(fs, root)) == ["kept"]


def test_a_forked_child_is_outside_its_parents_transaction(fs, root):
    run_python(
        """
        import fsspec, os, sys
        fs, root = fsspec.filesystem("tffs"), sys.argv[1]
        with fs.transaction:
            fs.pipe(f"{root}/parent", b"x")
            if not os.fork():
                fs.pipe(f"{root}/child", b"x")
                sys.exit()
            assert os.wait()[1] == 0
            assert [fs.exists(f"{root}/{name}") for name in ("parent", "child")] == [False, True]
        """,
        root,
    )
    assert list(stored(fs, root)) == ["child", "parent"]


@pytest.mark.parametrize("mode", ["w", "a", "w+"])
def test_threads_share_a_gfile(root, in_threads, mode):
    def write(number, rng):
        lines = [f"{number} {turn} {'é' * rng.randrange(90)}\n" for turn in range(1500)]
        for turn, line in enumerate(lines):
            file.write(line if turn % 2 else line.encode())
            if rng.random() < 0.001:
                file.flush()
        return lines

    def read(number, rng):
        start.wait()
        return list(file)

    with gfile.GFile(f"{root}/log", mode) as file:
        written = sorted(line for lines in in_threads(write) for line in lines)
    start = threading.Barrier(THREADS)
    with gfile.GFile(f"{root}/log") as file:
        assert sorted(line for lines in in_threads(read) for line in lines) == written

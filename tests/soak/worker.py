"""One of the soak's processes: python -m tests.soak.worker FOLDER SLOT

Each role is a generator that yields between operations. Any error that escapes fails the soak.
"""

import itertools
import os
import random
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

import tffs
from tests.soak import contents
from tests.soak.journal import Journal
from tests.support import KIB
from tffs.errors import AbortedError, NotFoundError, UnavailableError

SURVIVORS = ("append-1", "overwrite-1", "save-1", "read-1")
VICTIMS = ("append-2", "append-3", "overwrite-2", "save-2")


def slots_of(role):
    return [slot for slot in SURVIVORS + VICTIMS if slot.startswith(role)]


def append(folder, slot):
    journal, writer = Journal(folder, slot), f"{slot}@{os.getpid()}"
    with tffs.open(contents.LOG, "ab") as log:
        for number in itertools.count():
            log.write(contents.record(writer, number))
            log.flush()
            if number % 5 == 4:
                log.sync()
                journal.note("acknowledged", [writer, number + 1])
                yield


def overwrite(folder, slot):
    journal = Journal(folder, slot)
    for version in itertools.count(journal.highest("begun") + 1):
        journal.note("begun", version)
        data = contents.blob(version)
        with tffs.open(contents.blob_url(slot), "wb") as file:
            for start in range(0, len(data), 300 * KIB):
                file.write(data[start : start + 300 * KIB])
        journal.note("acknowledged", version)
        yield


def save(folder, slot):
    journal, manager = Journal(folder, slot), tffs.CheckpointManager(contents.run_url(slot), keep=2)
    for step in itertools.count(journal.highest("begun") + 1):
        journal.note("begun", step)
        manager.save(step, contents.state(step))
        journal.note("acknowledged", step)
        yield


def check_log(folder):
    wanted = {
        writer: count
        for slot in slots_of("append")
        for writer, count in Journal(folder, slot).values("acknowledged")
    }
    if not wanted:
        return 0
    with tffs.open(contents.LOG) as log:
        try:
            counts = contents.count_records(log)
        finally:
            log.read()  # A stream's checksum comes at its end, and tells transit from storage.
    for writer, count in wanted.items():
        assert counts.get(writer, 0) >= count, f"acknowledged records of {writer} are lost"
    return sum(counts.values())


def check_latest(folder, slot):
    """What is stored is whole, and no older than the last write that was acknowledged."""
    acknowledged = Journal(folder, slot).highest("acknowledged")
    if acknowledged < 0:
        return
    if slot.startswith("save"):
        found = contents.step_of(tffs.CheckpointManager(contents.run_url(slot)).load())
    else:
        with tffs.open(contents.blob_url(slot)) as file:
            found = contents.version_of(file.read())
    assert found >= acknowledged, f"{slot} is at {found}, but {acknowledged} was acknowledged"


def read(folder, slot):
    journal = Journal(folder, slot)
    for other in itertools.cycle([None, *slots_of("overwrite"), *slots_of("save")]):
        try:
            check_latest(folder, other) if other else check_log(folder)
            journal.note("acknowledged", other)
        except tffs.errors.DataLossError as error:
            journal.note("corruption caught", str(error))
        except (AbortedError, NotFoundError) as error:
            # A blob may be replaced mid-read, and a step pruned. The log only grows.
            if not other or (isinstance(error, NotFoundError) and other.startswith("overwrite")):
                raise
            journal.note("overtaken", str(error))
        yield


def main(folder, slot):
    roles = {role.__name__: role for role in (append, overwrite, save, read)}
    journal, process = Journal(folder, slot), psutil.Process()
    while True:  # Before its first contact, a client takes an outage for a wrong address.
        with suppress(UnavailableError):
            tffs.gfile.exists(contents.LOG)
            break
    for _ in roles[slot.partition("-")[0]](folder, slot):
        time.sleep(random.uniform(0.05, 0.2))
        usage = {
            "threads": process.num_threads(),
            "descriptors": process.num_fds(),
            "megabytes": process.memory_info().rss >> 20,
        }
        journal.note("usage", usage)
        if (folder / "stop").exists():
            return


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])

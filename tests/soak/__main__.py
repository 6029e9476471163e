"""Nine processes append, overwrite, read and save under faults. Threads and signal handlers share
files, a crowd appends to one object, writers get Ctrl-C or are killed, and the emulator is killed
and restarted. Then every acknowledged byte must be there, exactly once.

python -m tests.soak [--seconds 120] [--seed 0]
"""

import argparse
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from tests.soak import worker
from tests.soak.journal import Journal
from tests.soak.worker import SURVIVORS, VICTIMS

FAULTS = [  # One request in ten, all told.
    {"kind": "status", "status": 503, "probability": 0.025},
    {"kind": "status", "status": 429, "probability": 0.01},
    {"kind": "lost_reply", "probability": 0.04},
    {"kind": "cut", "after": 100, "probability": 0.02},
    {"kind": "corrupt", "after": 100, "probability": 0.01},
    {"kind": "stall", "call": ["download", "upload"], "after": 100, "probability": 0.001},
]
ALLOWED_GROWTH = {"threads": 2, "descriptors": 4, "megabytes": 40}


def prepare_signals():
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # Until a role has a handler for it.
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # A shell's background job ignores it.


class Soak:
    def __init__(self, folder, seed):
        self.folder, self.random = folder, random.Random(seed)
        self.processes, self.kills, self.port = {}, Counter(), 0
        (folder / "seed" / "bucket").mkdir(parents=True)

    def start_emulator(self, faults):
        flags = ["--scheme", "http", "--port", str(self.port), "--log-level", "error"]
        flags += ["--data", self.folder / "seed", "--filesystem-root", self.folder / "store"]
        if self.kills["emulator"] % 3 == 2:
            flags.append("--strict-limits")
        for fault in faults:
            endless = {"times": None, "seed": self.random.randrange(1 << 30)}
            flags += ["--fault", json.dumps(fault | endless)]
        command = [sys.executable, "-m", "tffs_emulator", *flags]
        self.processes["emulator"] = process = subprocess.Popen(command, stdout=subprocess.PIPE)
        os.environ["STORAGE_EMULATOR_HOST"] = url = process.stdout.readline().decode().strip()
        self.port = int(url.rpartition(":")[2])

    def start_worker(self, slot):
        command = [sys.executable, "-m", "tests.soak.worker", self.folder, slot]
        self.processes[slot] = subprocess.Popen(command, preexec_fn=prepare_signals)

    def interrupt(self, slot):
        """Ctrl-C, which Python drops if it lands in a finalizer. Exit waits for flushed appends."""
        for seconds in (60, 120):
            self.processes[slot].send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                status = self.processes[slot].wait(seconds)
                assert status in (0, -signal.SIGINT), f"{slot} failed after Ctrl-C"
                return
        raise AssertionError(f"{slot} hangs after Ctrl-C")

    def kill(self, name):
        self.processes[name].kill()
        self.processes[name].communicate()

    def run(self, seconds):
        self.start_emulator(FAULTS)
        for slot in SURVIVORS + VICTIMS:
            self.start_worker(slot)
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            for _ in range(self.random.randrange(5, 15)):
                time.sleep(0.2)
                signalled = self.random.choice(SURVIVORS + VICTIMS)
                self.processes[signalled].send_signal(signal.SIGUSR1)
            for name, process in self.processes.items():
                assert process.poll() is None, f"{name} failed"
            victim = "emulator" if self.kills.total() % 6 == 2 else self.random.choice(VICTIMS)
            is_gentle = victim != "emulator" and self.random.random() < 0.4
            self.interrupt(victim) if is_gentle else self.kill(victim)
            self.kills["by Ctrl-C" if is_gentle else victim.partition("-")[0]] += 1
            self.start_emulator(FAULTS) if victim == "emulator" else self.start_worker(victim)
        (self.folder / "stop").touch()
        for slot in SURVIVORS + VICTIMS:
            assert self.processes[slot].wait(120) == 0, f"{slot} failed"
        print("killed:", dict(self.kills))

    def check_bytes(self):
        self.kill("emulator")
        self.start_emulator([])
        print(f"log: {worker.check_log(self.folder):,} records, each whole, in order and once")
        for slot in worker.slots_of("overwrite") + worker.slots_of("save"):
            worker.check_latest(self.folder, slot)
        for slot in sorted(SURVIVORS + VICTIMS):
            journal = Journal(self.folder, slot)
            kinds = ("acknowledged", "signals handled", "overtaken", "corruption caught")
            counts = {kind: len(found) for kind in kinds if (found := journal.values(kind))}
            print(f"{slot}: {counts}")
            assert slot in VICTIMS or counts.get("acknowledged"), f"{slot} got nothing done"

    def check_growth(self):
        """The last quarter of each survivor's life against its second, when it has warmed up."""
        for slot in SURVIVORS:
            samples = Journal(self.folder, slot).values("usage")
            quarter = len(samples) // 4
            if quarter < 10:
                print(f"{slot}: too few operations to judge growth")
                continue
            for name, allowed in ALLOWED_GROWTH.items():
                early, late = (
                    statistics.median_low(sample[name] for sample in window)
                    for window in (samples[quarter : 2 * quarter], samples[-quarter:])
                )
                print(f"{slot}: {name} {early}, then {late}")
                assert late <= early + allowed, f"{slot}: {name} grew from {early} to {late}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        soak = Soak(Path(folder), arguments.seed)
        try:
            soak.run(arguments.seconds)
            soak.check_bytes()
            soak.check_growth()
        finally:
            for name in soak.processes:
                soak.processes[name].kill()
                soak.processes[name].wait()
    print("passed")


if __name__ == "__main__":
    main()

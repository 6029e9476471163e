"""What kind of filesystem holds a file, where that changes what is safe."""

import os
from contextlib import suppress
from functools import lru_cache

_LOCKS_STAY_HERE = {"nolock", "local_lock=all", "local_lock=flock"}


def is_fuse(device: int) -> bool:
    return _mount(device)[0].startswith("fuse")


def is_nfs(device: int) -> bool:
    return _mount(device)[0] in ("nfs", "nfs4")


def shares_locks(device: int) -> bool:
    """Whether every machine that can write there would see a lock taken on this one."""
    return not (is_fuse(device) or _LOCKS_STAY_HERE & _mount(device)[1])


@lru_cache(maxsize=64)
def _mount(device: int) -> tuple[str, frozenset[str]]:
    """The type and options of the mount with this `st_dev`. Only Linux tells."""
    number = f"{os.major(device)}:{os.minor(device)}".encode()
    with suppress(OSError), open("/proc/self/mountinfo", "rb") as mounts:
        for line in mounts:
            if line.split()[2] == number:
                kind, *_, options = os.fsdecode(line.partition(b" - ")[2]).split()
                return kind, frozenset(options.split(","))
    return "", frozenset()

"""Marking a file or folder as in use, by a shared lock that ends with its process."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def is_at(descriptor: int, path: Path) -> bool:
    """Whether `path` still names what is open."""
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


def hold(descriptor: int, path: Path) -> bool:
    """Keep `path` from eviction until the descriptor is closed. False if it has just gone."""
    fcntl.flock(descriptor, fcntl.LOCK_SH)
    return is_at(descriptor, path)


@contextmanager
def claim(path: Path) -> Iterator[bool]:
    """Whether nobody holds `path`. If so, nobody can until the block ends."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:  # Nobody can be using what cannot be opened.
        yield True
        return
    try:
        is_free = False
        with suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_free = True
        yield is_free
    finally:
        os.close(descriptor)

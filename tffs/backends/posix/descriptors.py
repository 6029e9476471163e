"""Careful forms of system calls on descriptors."""

import errno
import fcntl
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tffs.errors import AbortedError
from tffs.options import MIB
from tffs.runtime.workers import check_cancelled

_STEP = 16 * MIB


def write_all(descriptor: int, data: bytes | bytearray | memoryview) -> None:
    view = memoryview(data)
    while view:
        view = view[os.write(descriptor, view[: 1024 * MIB]) :]


def copy_range(path: str, source: int, target: int, start: int, stop: int) -> None:
    """Copy bytes of `source`, the file at `path`, to the position of `target`."""
    use_sendfile = sys.platform == "linux"
    while start < stop:
        check_cancelled()
        size = min(stop - start, _STEP)
        if use_sendfile:
            try:
                count = os.sendfile(target, source, start, size)
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.ENOSYS):
                    raise
                use_sendfile = False  # Some filesystems lack it.
                continue
        else:
            data = os.pread(source, size, start)
            write_all(target, data)
            count = len(data)
        if not count:
            raise AbortedError(path, "the file shrank while it was being copied")
        start += count


@contextmanager
def whole_append(descriptor: int) -> Iterator[None]:
    """Keep other tffs appenders out, and cut the file back if the block fails part way."""
    with suppress(OSError):  # Some network filesystems have no locks; O_APPEND still holds.
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    size = os.fstat(descriptor).st_size
    try:
        yield
    except BaseException:
        with suppress(OSError):
            os.ftruncate(descriptor, size)
        raise
    finally:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)


def make_durable(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Pipes and devices cannot.
            raise


def make_entry_durable(path: str) -> None:
    """A new name survives a power cut only once its folder is synced."""
    with suppress(PermissionError):  # A folder can be writable without being readable.
        folder = os.open(os.path.dirname(path), os.O_RDONLY)
        try:
            make_durable(folder)
        finally:
            os.close(folder)


def is_open_at(descriptor: int, path: str) -> bool:
    """Whether `path` still names the open file."""
    try:
        return os.path.samestat(os.fstat(descriptor), os.stat(path))
    except FileNotFoundError:
        return False


def rename_exclusively(source: str, target: str) -> None:
    """Rename, raising FileExistsError if `target` exists, even against a racing creator."""
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.EMLINK):
            raise
        # No hard links here, so claim the name with an empty file first.
        os.close(os.open(target, os.O_CREAT | os.O_EXCL))
        os.replace(source, target)
    else:
        os.unlink(source)

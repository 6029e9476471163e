"""A forked child shares each descriptor's offset, so its reads would move its parent's place."""

import io
import os
import stat
import threading
from contextlib import suppress
from weakref import ref

# Not a WeakSet, which cannot be listed while another thread adds to it.
_files: set[ref[io.FileIO]] = set()
_fork = threading.local()


def with_own_offset(file: io.FileIO) -> io.FileIO:
    """Have a forked child read `file` through a descriptor of its own, or find it closed."""
    _files.add(ref(file, _files.discard))
    return file


def _note_offsets() -> None:
    """Before the fork, since the parent may have read on by the time that the child runs."""
    _fork.offsets = []
    for reference in _files.copy():
        with suppress(OSError, ValueError):
            if (file := reference()) and stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                _fork.offsets.append((reference, file.tell()))


def _reopen_all() -> None:
    for reference, offset in _fork.offsets:
        if (file := reference()) and not file.closed and not _reopen(file, offset):
            file.close()


def _reopen(file: io.FileIO, offset: int) -> bool:
    # The first name serves on Linux even if the file was replaced or deleted.
    for name in (f"/proc/self/fd/{file.fileno()}", file.name):
        with suppress(OSError), io.FileIO(name) as own:
            if os.path.sameopenfile(own.fileno(), file.fileno()):
                own.seek(offset)
                os.dup2(own.fileno(), file.fileno(), inheritable=False)
                return True
    return False


os.register_at_fork(before=_note_offsets, after_in_child=_reopen_all)

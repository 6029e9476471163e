"""Python's readers split a line between two threads that meet at the end of their buffer."""

import threading
from typing import TYPE_CHECKING, Any

from tffs.runtime.fork import PerProcess


class OneReaderAtATime(PerProcess):
    """A mixin for a built-in reader. No worker needs its lock, and a signal handler re-enters."""

    def _share(self, base: Any) -> None:
        self._base = base  # Quicker than `super()`, which would be called for every line.
        PerProcess.__init__(self)

    def _reset(self) -> None:
        self._lock = threading.RLock()

    if not TYPE_CHECKING:  # The signatures stay those of the built-in.

        def read(self, size=-1, /):
            with self._lock:
                return self._base.read(self, size)

        def readline(self, size=-1, /):
            with self._lock:
                return self._base.readline(self, size)

        def seek(self, offset, whence=0, /):
            with self._lock:
                return self._base.seek(self, offset, whence)

        def tell(self):
            with self._lock:
                return self._base.tell(self)

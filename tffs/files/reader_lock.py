"""Python's readers split a line between two threads that meet at the end of their buffer."""

import threading
from typing import Any

from tffs.runtime.fork import PerProcess


class OneReaderAtATime(PerProcess):
    """A mixin for a built-in reader. No worker needs its lock."""

    def _reset(self) -> None:
        self._lock: Any = threading.RLock()

    def _turn(self) -> Any:
        """The lock. As Python's own files do, it refuses a handler that interrupts a call here."""
        if self._lock._is_owned():
            raise RuntimeError(f"reentrant call inside {self!r}; open the file again instead")
        return self._lock

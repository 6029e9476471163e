"""The memory that read-ahead and upload buffers share."""

import threading

from tffs.forking import PerProcess
from tffs.tasks import TICK, check_cancelled


class MemoryBudget(PerProcess):
    """Counts reserved bytes. Only callers' threads wait here, never a pool's workers."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        super().__init__()

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self.used = 0
        self._draining = 0

    def try_reserve(self, size: int, *, share: float = 1.0) -> bool:
        """Reserve `size` bytes if that keeps use within `share` of the capacity."""
        with self._changed:
            fits = self.used + size <= self.capacity * share
            if fits:
                self.used += size
            return fits

    def reserve(self, size: int) -> bool:
        """Reserve `size` bytes, waiting while uploads under way will free some.

        Bytes held by idle files may never come back, so then it overdraws and returns False.
        """
        with self._changed:
            while self.used + size > self.capacity and self._draining > self.capacity // 8:
                check_cancelled()
                self._changed.wait(TICK)
            self.used += size
            return self.used <= self.capacity

    def promise_release(self, size: int) -> None:
        """Mark reserved bytes as ones that workers will release without any caller's help."""
        with self._changed:
            self._draining += size

    def release(self, size: int, *, promised: bool = False) -> None:
        with self._changed:
            self.used -= size
            if promised:
                self._draining -= size
            self._changed.notify_all()

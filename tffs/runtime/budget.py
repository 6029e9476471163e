"""The memory that read-ahead and upload buffers share."""

import threading
from typing import Protocol
from weakref import WeakSet

from tffs.runtime.fork import PerProcess
from tffs.runtime.workers import TICK, check_cancelled


class Member(Protocol):
    """Holds reserved memory that it can do without."""

    def shrink(self, size: int) -> None: ...


class MemoryBudget(PerProcess):
    """Counts reserved bytes. Only callers' threads wait here, never a pool's workers."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        super().__init__()

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self.used = 0
        self._draining = 0
        self._members: WeakSet[Member] = WeakSet()

    def join(self, member: Member) -> int:
        """Count `member` among those that share the budget, and return their number."""
        with self._changed:
            self._members.add(member)
            return len(self._members)

    def leave(self, member: Member) -> None:
        with self._changed:
            self._members.discard(member)

    def shrink_members(self, size: int) -> None:
        with self._changed:
            members = list(self._members)
        for member in members:
            member.shrink(size)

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

"""The running totals behind `fs.stats()`."""

import threading

from tffs.runtime.fork import PerProcess

_NAMES = (
    "requests",
    "retries",
    "replaced_replies",
    "bytes_read",
    "bytes_written",
    "cache_hits",
    "cache_misses",
    "stat_cache_hits",
    "stat_cache_misses",
)


class Counters(PerProcess):
    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._totals = dict.fromkeys(_NAMES, 0)

    def add(self, name: str, amount: int = 1) -> None:
        with self._lock:
            self._totals[name] += amount

    def snapshot(self) -> dict[str, int]:
        with self._lock:
            return dict(self._totals)

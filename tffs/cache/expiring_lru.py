"""An LRU cache whose entries expire."""

import math
import threading
import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Generic, TypeVar

from cachetools import Cache, TLRUCache

from tffs.cache.flights import Flight
from tffs.runtime.counters import Counters
from tffs.runtime.fork import PerProcess

_Value = TypeVar("_Value")


class ExpiringLRUCache(PerProcess, Generic[_Value]):
    """Thread-safe. An age of 0 stores nothing; a count of 0 is no limit. None is not a value."""

    def __init__(
        self,
        max_age: float,
        max_entries: int,
        counters: Counters,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.enabled = max_age > 0
        self._max_age, self._max_entries = max_age, max_entries
        self._counters, self._clock = counters, clock
        super().__init__()

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._flights: dict[Hashable, Flight[_Value]] = {}
        self._entries: TLRUCache[Hashable, _Value] = TLRUCache(
            self._max_entries or math.inf,
            # An entry of exactly the maximum age is still valid.
            lambda _key, _value, now: math.nextafter(now + self._max_age, math.inf),
            self._clock,
        )

    def lookup(self, key: Hashable) -> _Value | None:
        with self._lock:
            return self._get(key)

    def _get(self, key: Hashable) -> _Value | None:
        try:
            return self._entries[key]
        except KeyError:
            return None

    def insert(self, key: Hashable, value: _Value) -> None:
        if self.enabled:
            with self._lock:
                self._entries[key] = value

    def lookup_or_compute(self, key: Hashable, compute: Callable[[], _Value]) -> _Value:
        """Compute a missing value once, outside the lock. A failure is not stored."""
        if not self.enabled:
            return compute()
        while True:
            with self._lock:
                value, flight = self._get(key), self._flights.get(key)
                if value is None and flight is None:
                    flight = self._flights[key] = Flight()
                    break
            if value is None and flight is not None:
                value = flight.wait()
            if value is not None:
                self._counters.add("stat_cache_hits")
                return value
        self._counters.add("stat_cache_misses")
        try:
            value = compute()
            return value
        except BaseException as error:
            flight.fail(error)
            raise
        finally:
            self._land(key, flight, value)

    def _land(self, key: Hashable, flight: Flight[_Value], value: _Value | None) -> None:
        with self._lock:
            if self._flights.get(key) is flight:  # Otherwise it was invalidated meanwhile.
                del self._flights[key]
                if value is not None:
                    self._entries[key] = value
        if value is not None:
            flight.succeed(value)

    def delete(self, key: Hashable) -> bool:
        """Drop an entry, and say whether one was held, expired or not."""
        with self._lock:
            self._flights.pop(key, None)
            held = Cache.__contains__(self._entries, key)
            with suppress(KeyError):  # Raised for an expired entry too, after dropping it.
                del self._entries[key]
            return held

    def clear(self) -> None:
        with self._lock:
            self._flights.clear()
            self._entries.clear()

"""Network profiles: the latency and bandwidth that clients meet."""

import asyncio
import random
import time
from dataclasses import dataclass
from typing import Literal

_MB = 1_000_000
_LARGE_BURST = 1 << 20
_SMALL_BURST = 64 << 10
_UNPACED_STEP = 16 << 20
_STRAGGLER_SLOWDOWN = 20
_OVERSLEEP_CREDIT = 0.005


@dataclass(frozen=True, slots=True)
class Profile:
    latency: float = 0.0  # seconds before each request is handled
    stream_rate: float = 0.0  # bytes a second for one transfer; 0 is unlimited
    link_rate: float = 0.0  # bytes a second for all transfers in one direction
    straggler_share: float = 0.0
    burst: int = _LARGE_BURST  # a download's bytes arrive this many at a time


PROFILES = {
    "loopback": Profile(),
    "cloud": Profile(0.030, 100 * _MB, 1250 * _MB),
    "stragglers": Profile(0.030, 100 * _MB, 1250 * _MB, 0.05),
    "wide": Profile(0.030, 10 * _MB, 1250 * _MB),
    "far": Profile(0.150, 25 * _MB, 1250 * _MB),
    "trickle": Profile(0.030, 10 * _MB, 300 * _MB, burst=_SMALL_BURST),
    "thin": Profile(0.100, 12 * _MB, 12 * _MB, burst=_SMALL_BURST),
}


class _Schedule:
    """The time at which everything booked so far will have passed."""

    def __init__(self) -> None:
        self._clear_at = 0.0

    def book(self, size: int, rate: float) -> float:
        if rate:
            start = max(self._clear_at, time.monotonic() - _OVERSLEEP_CREDIT)
            self._clear_at = start + size / rate
        return self._clear_at if rate else 0.0


class Throttle:
    """Holds one transfer to its own rate and to its share of the link."""

    def __init__(self, rate: float, link: _Schedule, profile: Profile) -> None:
        self.rate = rate
        self.step = profile.burst if rate else _UNPACED_STEP  # bytes to move at a time
        self._own = _Schedule()
        self._link = link
        self._link_rate = profile.link_rate

    def slow_to(self, rate: float) -> None:
        """Crawl from here on, in steps of 10 ms so that the connection is never silent."""
        self.rate = rate
        self.step = max(1, int(rate / 100))

    async def admit(self, size: int) -> None:
        due = max(self._own.book(size, self.rate), self._link.book(size, self._link_rate))
        wait = due - time.monotonic()
        # Timers are no finer than this; a shorter debt is carried to the next step.
        if wait > 0.001:
            await asyncio.sleep(wait)


class Network:
    """The link between the emulator and all its clients."""

    def __init__(self, profile: str) -> None:
        self.select(profile)
        self._links = {"in": _Schedule(), "out": _Schedule()}
        self._random = random.Random(1)

    def select(self, name: str) -> None:
        if name not in PROFILES:
            raise ValueError(f"unknown profile {name!r}; choose from {', '.join(PROFILES)}")
        self.name, self.profile = name, PROFILES[name]

    def throttle(self, direction: Literal["in", "out"]) -> Throttle:
        profile = self.profile
        rate = profile.stream_rate
        if profile.straggler_share and self._random.random() < profile.straggler_share:
            rate /= _STRAGGLER_SLOWDOWN
        return Throttle(rate, self._links[direction], profile)

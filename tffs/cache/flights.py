"""One computation per key, however many threads ask."""

import threading
from typing import Generic, TypeVar

from tffs.errors import CancelledError
from tffs.runtime.workers import TICK, check_cancelled

_Value = TypeVar("_Value")


class Flight(Generic[_Value]):
    """A value that one thread is fetching while others wait."""

    def __init__(self) -> None:
        self._landed = threading.Event()
        self._value: _Value | None = None
        self._error: BaseException | None = None

    def succeed(self, value: _Value) -> None:
        self._value = value
        self._landed.set()

    def fail(self, error: BaseException) -> None:
        # One caller's Ctrl-C or cancellation is not the others' failure: they fetch anew.
        if isinstance(error, Exception) and not isinstance(error, CancelledError):
            self._error = error
        self._landed.set()

    def wait(self) -> _Value | None:
        """The value, or None if its fetcher gave up. Raises what the fetch raised."""
        while not self._landed.wait(TICK):
            check_cancelled()
        if self._error is not None:
            raise self._error
        return self._value

"""Text files that keep the guarantees of the binary file under them."""

import io
from typing import Any

from tffs.files.reader_lock import OneReaderAtATime
from tffs.files.writable import WriteFile

_FORWARDED = (
    "acl",
    "if_generation_match",
    "kms_key_name",
    "content_type",
    "metadata",
    "fixed_key_metadata",
    "fs",
    "blocksize",
    "autocommit",
)


class TextReader(OneReaderAtATime, io.TextIOWrapper):
    """The text file that `tffs.open` gives in mode `r`.

    Threads may share it: each line goes to one of them, whole. It pickles with its position.

    Example:
        ```python
        with tffs.open("gs://bucket/log.txt", "r") as log:
            lines = list(log)
        ```
    """

    def __init__(self, file: Any, encoding: str, errors: str | None, newline: str | None) -> None:
        io.TextIOWrapper.__init__(self, file, encoding, errors, newline)
        self._arguments = (file, encoding, errors, newline)
        self._share(io.TextIOWrapper)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _reopen, (self._arguments, self.tell())


def _reopen(arguments: tuple[Any, str, str | None, str | None], position: int) -> TextReader:
    reader = TextReader(*arguments)
    reader.seek(position)
    return reader


class TextWriter(io.TextIOWrapper):
    """The text file that `tffs.open` gives in modes `w`, `x` and `a`.

    It holds no bytes of its own, so it has all the guarantees and attributes of the `WriteFile`
    under it: threads and signal handlers may share it, and each `write` lands once and whole.

    Example:
        ```python
        with tffs.open("gs://bucket/log.txt", "a") as log:
            log.write("started\\n")
            log.sync()
        ```
    """

    def __init__(
        self, file: WriteFile, encoding: str, errors: str | None, newline: str | None
    ) -> None:
        self._file = file
        file.claims_seekable = True
        super().__init__(file, encoding, errors, newline, write_through=True)
        if not file.readable():
            self.write("")  # A byte order mark goes first, before threads can race for it.

    def sync(self) -> None:
        """Publish what was written, and wait until it is durable."""
        self._file.sync()

    def commit(self) -> None:
        """Publish and close, even in a transaction."""
        self._file.commit()

    def discard(self) -> None:
        """Close, dropping what was not yet published or handed over."""
        self._file.discard()

    def close(self) -> None:
        """Publish and close. If that fails, the old content remains."""
        self._file.close()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._file, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FORWARDED:
            setattr(self._file, name, value)
        else:
            super().__setattr__(name, value)

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._file.__exit__(kind, *details)

    def __del__(self) -> None:
        """Not the inherited finalizer, which would close the file and so publish it."""

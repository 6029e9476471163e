"""Text files that keep the guarantees of the binary file under them."""

import io
from typing import Any

from tffs.files.writable import WriteFile


class TextReader(io.TextIOWrapper):
    def __init__(self, file: Any, encoding: str, errors: str | None, newline: str | None) -> None:
        super().__init__(file, encoding, errors, newline)
        self._arguments = (file, encoding, errors, newline)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _reopen, (self._arguments, self.tell())


def _reopen(arguments: tuple[Any, str, str | None, str | None], position: int) -> TextReader:
    reader = TextReader(*arguments)
    reader.seek(position)
    return reader


class TextWriter(io.TextIOWrapper):
    """It holds no bytes of its own, so the binary file alone decides what is published."""

    def __init__(
        self, file: WriteFile, encoding: str, errors: str | None, newline: str | None
    ) -> None:
        self._file = file
        file.claims_seekable = True
        super().__init__(file, encoding, errors, newline, write_through=True)

    def sync(self) -> None:
        self._file.sync()

    def commit(self) -> None:
        self._file.commit()

    def discard(self) -> None:
        self._file.discard()

    def close(self) -> None:
        self._file.close()

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._file.__exit__(kind, *details)

    def __del__(self) -> None:
        """Not the inherited finalizer, which would close the file and so publish it."""

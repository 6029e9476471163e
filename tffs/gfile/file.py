"""`GFile`."""

import io
import os
from collections.abc import Iterable
from typing import Any, Self

from tffs.core import paths
from tffs.core.backend import WriteOptions
from tffs.core.statuses import os_errors
from tffs.errors import InvalidArgumentError, PermissionDeniedError, UnimplementedError
from tffs.files.modes import open_file
from tffs.files.text import TextReader
from tffs.storage import get_storage

_MODES = {kind + rest for kind in "rwa" for rest in ("", "b", "+", "+b", "b+")}


class GFile:
    """A file with TensorFlow's interface. Text is UTF-8, and line ends are never changed."""

    def __init__(self, name: paths.PathArgument, mode: str = "r") -> None:
        self.name, self.mode = paths.text_of(name), mode
        self._url = url = paths.resolve_own(name)
        if mode not in _MODES:
            raise InvalidArgumentError(url, f"mode must be r, w or a, with + or b, not {mode!r}")
        # TensorFlow code often says `+` and then goes one way, which works anywhere.
        both_ways = "+" in mode and mode[0] != "a" and paths.is_local(url)
        self._file = open_file(get_storage(), url, mode[0] + "b" + "+" * both_ways, WriteOptions())
        self._text: io.TextIOWrapper | None = None

    def _allowed(self, possible: bool, action: str) -> None:
        if not possible and "+" in self.mode:
            raise UnimplementedError(self._url, f"mode {self.mode} cannot {action} here")
        if not possible:
            raise PermissionDeniedError(self._url, f"mode {self.mode} cannot {action}")

    def _reader(self) -> Any:
        self._allowed(self._file.readable(), "read")
        if "b" in self.mode:
            return self._file
        if self._text is None:
            self._text = _BorrowedText(self._file, "utf-8", None, "\n")
        return self._text

    def _drop_decoder(self) -> None:
        """Put the file back at the last character read, since the decoder reads ahead."""
        if self._text is not None:
            position, self._text = self._text.tell(), None
            self._file.seek(position)

    def read(self, n: int | None = -1) -> Any:
        return self._reader().read(n)

    def readinto(self, buffer: Any) -> int:
        self._allowed(self._file.readable(), "read")
        self._drop_decoder()
        return int(self._file.readinto(buffer))

    def readline(self, size: int = -1) -> Any:
        return self._reader().readline(size)

    def readlines(self) -> list[Any]:
        return list(self)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if line := self.readline():
            return line
        raise StopIteration

    next = __next__

    def write(self, file_content: Any) -> int:
        """Take text or bytes, in any mode."""
        self._allowed(self._file.writable(), "write")
        self._drop_decoder()
        if isinstance(file_content, str):
            self._file.write(file_content.encode())
            return len(file_content)
        return int(self._file.write(file_content))

    def writelines(self, lines: Iterable[Any]) -> None:
        for line in lines:
            self.write(line)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        """Offsets count bytes, in text mode too."""
        self._drop_decoder()
        with os_errors(self._url):
            return int(self._file.seek(offset, whence))

    def tell(self) -> int:
        return int((self._text or self._file).tell())

    def size(self) -> int:
        return int(self._file.size)

    def flush(self) -> None:
        """Publish what was written so far."""
        if self._file.writable() and not self.closed:
            self._file.sync()

    def close(self) -> None:
        self._file.close()

    @property
    def closed(self) -> bool:
        return bool(self._file.closed)

    def readable(self) -> bool:
        return bool(self._file.readable())

    def writable(self) -> bool:
        return bool(self._file.writable())

    def seekable(self) -> bool:
        return bool(self._file.seekable())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.__exit__(*exception)


class _BorrowedText(TextReader):
    def __del__(self) -> None:
        """Not the inherited finalizer, which would close the file."""

"""Canonical status codes, and an exception for each that is also the expected built-in."""

import errno as _errno
import os
from enum import IntEnum
from typing import Any, ClassVar

__all__ = [
    "AbortedError",
    "AlreadyExistsError",
    "CancelledError",
    "Code",
    "DataLossError",
    "DeadlineExceededError",
    "FailedPreconditionError",
    "InternalError",
    "InvalidArgumentError",
    "IsDirectoryError",
    "NotDirectoryError",
    "NotFoundError",
    "OutOfRangeError",
    "PermissionDeniedError",
    "ResourceExhaustedError",
    "StatusError",
    "UnauthenticatedError",
    "UnavailableError",
    "UnimplementedError",
    "UnknownError",
]


class Code(IntEnum):
    """The status codes of gRPC and TensorFlow."""

    OK = 0
    CANCELLED = 1
    UNKNOWN = 2
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    ALREADY_EXISTS = 6
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    ABORTED = 10
    OUT_OF_RANGE = 11
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14
    DATA_LOSS = 15
    UNAUTHENTICATED = 16


class StatusError(OSError):
    """A failure with a `code`. `filename` is the URL and `strerror` the cause."""

    code: ClassVar[Code] = Code.UNKNOWN
    _default_errno: ClassVar[int] = _errno.EIO

    def __init__(self, url: str, cause: str = "", errno: int | None = None) -> None:
        number = self._default_errno if errno is None else errno
        super().__init__(number, cause or os.strerror(number), url)

    def __str__(self) -> str:
        return f"{self.filename}: {self.strerror}" if self.filename else str(self.strerror)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.filename!r}, {self.strerror!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.filename, self.strerror, self.errno), self.__dict__


class CancelledError(StatusError):
    code, _default_errno = Code.CANCELLED, _errno.ECANCELED


class UnknownError(StatusError):
    code = Code.UNKNOWN


class InvalidArgumentError(StatusError, ValueError):
    code, _default_errno = Code.INVALID_ARGUMENT, _errno.EINVAL


class DeadlineExceededError(StatusError, TimeoutError):
    code, _default_errno = Code.DEADLINE_EXCEEDED, _errno.ETIMEDOUT


class NotFoundError(StatusError, FileNotFoundError):
    code, _default_errno = Code.NOT_FOUND, _errno.ENOENT


class AlreadyExistsError(StatusError, FileExistsError):
    code, _default_errno = Code.ALREADY_EXISTS, _errno.EEXIST


class PermissionDeniedError(StatusError, PermissionError):
    code, _default_errno = Code.PERMISSION_DENIED, _errno.EACCES


class ResourceExhaustedError(StatusError):
    code, _default_errno = Code.RESOURCE_EXHAUSTED, _errno.ENOSPC


class FailedPreconditionError(StatusError):
    code, _default_errno = Code.FAILED_PRECONDITION, _errno.EBUSY


class IsDirectoryError(FailedPreconditionError, IsADirectoryError):
    _default_errno = _errno.EISDIR


class NotDirectoryError(FailedPreconditionError, NotADirectoryError):
    _default_errno = _errno.ENOTDIR


class AbortedError(StatusError):
    code, _default_errno = Code.ABORTED, _errno.ESTALE


class OutOfRangeError(StatusError, EOFError):
    """After a read past the end, `count` is the number of bytes delivered, and `data` holds
    them if the call was to return bytes."""

    code, _default_errno = Code.OUT_OF_RANGE, _errno.ERANGE
    count: int = 0
    data: bytes = b""


class UnimplementedError(StatusError, NotImplementedError):
    code, _default_errno = Code.UNIMPLEMENTED, _errno.ENOTSUP


class InternalError(StatusError):
    code = Code.INTERNAL


class UnavailableError(StatusError, ConnectionError):
    code, _default_errno = Code.UNAVAILABLE, _errno.EAGAIN


class DataLossError(StatusError):
    code = Code.DATA_LOSS


class UnauthenticatedError(StatusError, PermissionError):
    code, _default_errno = Code.UNAUTHENTICATED, _errno.EACCES

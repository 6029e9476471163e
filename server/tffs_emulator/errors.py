"""Refusals, in the terms of both of GCS's APIs."""

from http import HTTPStatus

# The JSON API's reason and the XML API's code that go with each status.
_NAMES = {
    304: ("notModified", "NotModified"),
    400: ("invalid", "InvalidArgument"),
    401: ("authError", "AuthenticationRequired"),
    403: ("forbidden", "AccessDenied"),
    404: ("notFound", "NoSuchKey"),
    405: ("methodNotAllowed", "MethodNotAllowed"),
    408: ("uploadBrokenConnection", "RequestTimeout"),
    409: ("conflict", "Conflict"),
    410: ("gone", "Gone"),
    411: ("lengthRequired", "MissingContentLength"),
    412: ("conditionNotMet", "PreconditionFailed"),
    413: ("uploadTooLarge", "EntityTooLarge"),
    416: ("requestedRangeNotSatisfiable", "InvalidRange"),
    429: ("rateLimitExceeded", "SlowDown"),
    503: ("backendError", "ServiceUnavailable"),
}


class ApiError(Exception):
    """A request that GCS would refuse. Whoever raises it has changed nothing."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        reason: str = "",
        code: str = "",
        headers: dict[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        usual_reason, usual_code = _NAMES.get(status, ("backendError", "InternalError"))
        self.status = status
        self.message = message
        self.reason = reason or usual_reason
        self.code = code or usual_code
        self.headers = headers or {}


def invalid(message: str, *, reason: str = "", code: str = "") -> ApiError:
    return ApiError(HTTPStatus.BAD_REQUEST.value, message, reason=reason, code=code)


def required(what: str) -> ApiError:
    return invalid(f"Required parameter: {what}", reason="required")


def unsupported(what: str) -> ApiError:
    return invalid(f"The emulator does not support {what}.", code="NotImplemented")


def quoted(value: object) -> str:
    """A client's value as it may appear in a message: escaped and short."""
    text = repr(value)
    return text if len(text) <= 100 else f"{text[:100]}..."

"""Credentials, through google-auth, which is imported only if they are needed."""

import json
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tffs.errors import UnauthenticatedError, UnavailableError
from tffs.net.retry import Transient
from tffs.runtime.fork import PerProcess
from tffs.runtime.workers import TICK, check_cancelled

_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_WHAT_TO_SET = (
    "Set GOOGLE_APPLICATION_CREDENTIALS to a key file, run `gcloud auth application-default "
    "login`, or pass token= (a key file, google-auth credentials, or 'anon' for public data)"
)
# So that a thousand parallel reads do not each repeat a slow search that has just failed.
_REMEMBER_FAILURE_SECONDS = 2.0


class Authorizer(PerProcess):
    def __init__(self, token: Any, timeout: float) -> None:
        self._token, self._timeout = token, timeout
        self._credentials: Any = None
        self._failure: tuple[float, str] | None = None
        self.project: str | None = None
        super().__init__()

    def _reset(self) -> None:
        self._lock = threading.Lock()

    def headers(self, url: str, method: str, endpoint: str) -> dict[str, str]:
        """What authorizes a request, after refreshing a token that is about to expire."""
        headers: dict[str, str] = {}
        if self._token != "anon":
            with self._using(url) as credentials:
                credentials.before_request(self.request, method, endpoint, headers)
        return headers

    def renew(self, url: str, refused: dict[str, str]) -> bool:
        """Replace the token that the server refused. False if there is no other to try."""
        if self._token == "anon":
            return False
        with self._using(url) as credentials:
            if credentials.token is None or self._is_bare_token():
                return False
            current: dict[str, str] = {}
            credentials.apply(current)
            if current.get("authorization") == refused.get("authorization"):
                credentials.refresh(self.request)
            return True

    def credentials(self, url: str) -> Any:
        with self._using(url) as credentials:
            return credentials

    def request(self, *args: Any, **kwargs: Any) -> Any:
        """google-auth's transport, with our timeout and no connection to inherit by a fork."""
        import requests
        from google.auth.transport.requests import Request

        kwargs["timeout"] = min(kwargs.get("timeout") or self._timeout, self._timeout)
        with requests.Session() as session:
            return Request(session)(*args, **kwargs)

    @contextmanager
    def _using(self, url: str) -> Iterator[Any]:
        from google.auth import exceptions

        while not self._lock.acquire(timeout=TICK):
            check_cancelled()
        try:
            if self._failure and time.monotonic() < self._failure[0]:
                raise UnauthenticatedError(url, self._failure[1])
            self._credentials = self._credentials or self._load(url)
            yield self._credentials
        except exceptions.GoogleAuthError as error:
            # Later arguments hold the token service's whole reply.
            cause = str(error.args[0] if error.args else type(error).__name__).rstrip(".")
            if _is_transient(error):
                failure = UnavailableError(url, f"cannot refresh the access token: {cause}")
                raise Transient(failure, in_doubt=False) from None
            cause = f"no usable credentials: {cause}. {_WHAT_TO_SET}"
            self._failure = (time.monotonic() + _REMEMBER_FAILURE_SECONDS, cause)
            raise UnauthenticatedError(url, cause) from None
        finally:
            self._lock.release()

    def _is_bare_token(self) -> bool:
        token = self._token
        return isinstance(token, str) and not (
            token in ("google_default", "cloud")
            or token.lstrip().startswith(("{", "/", "./", "~"))
            or token.endswith(".json")
            or os.path.exists(token)
        )

    def _load(self, url: str) -> Any:
        import google.auth
        from google.auth.credentials import with_scopes_if_required

        token = self._token
        if token in (None, "google_default"):
            credentials, self.project = google.auth.default(_SCOPES, self.request)
        elif token == "cloud":
            from google.auth import compute_engine

            credentials = compute_engine.Credentials()
        elif self._is_bare_token():
            from google.oauth2.credentials import Credentials

            credentials = Credentials(token.strip())
        elif isinstance(token, str):
            key = _read_key(url, token)
            credentials, self.project = google.auth.load_credentials_from_dict(
                key, _SCOPES, request=self.request
            )
        else:
            credentials = with_scopes_if_required(token, _SCOPES)
        return credentials


def _is_transient(error: Any) -> bool:
    from google.auth.exceptions import TransportError

    return error.retryable or any(isinstance(e, TransportError) for e in (error, error.__cause__))


def _read_key(url: str, token: str) -> Any:
    is_inline = token.lstrip().startswith("{")
    try:
        if is_inline:
            return json.loads(token)
        with open(os.path.expanduser(token), "rb") as file:
            return json.load(file)
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not JSON"
        name = "given as token=" if is_inline else token
        raise UnauthenticatedError(url, f"cannot read the key {name}: {cause}") from None

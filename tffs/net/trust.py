"""The authorities whose certificates are trusted."""

import logging
import os
import ssl
from typing import TYPE_CHECKING, TypeAlias

from tffs import errors
from tffs.runtime.log import log

if TYPE_CHECKING:
    from tffs.net.fast_tls import FastContext

TlsContext: TypeAlias = "ssl.SSLContext | FastContext"

_CA_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE")


def make_tls_context(*, fast: bool) -> TlsContext:
    """Trusts every bundle that the environment names, or else certifi's."""
    context = (_fast_context() if fast else None) or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    bundles = {os.environ[name]: name for name in _CA_VARIABLES if os.environ.get(name)}
    if not bundles:
        import certifi

        bundles = {certifi.where(): "certifi"}
    if folder := os.environ.get("SSL_CERT_DIR"):
        context.load_verify_locations(capath=folder)
    for path, source in bundles.items():
        try:
            context.load_verify_locations(**{"capath" if os.path.isdir(path) else "cafile": path})
        except OSError as error:
            raise errors.FailedPreconditionError(
                path, f"cannot load the certificates that {source} names: {error.strerror}"
            ) from error
    return context


def _fast_context() -> "FastContext | None":
    from tffs.net import fast_tls, openssl  # ctypes is slow to import.

    if functions := openssl.functions():
        return fast_tls.FastContext(functions)
    log(logging.INFO, "fast TLS is off: this Python hides its OpenSSL, and the system has none")
    return None

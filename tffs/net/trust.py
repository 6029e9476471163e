"""The authorities whose certificates are trusted."""

import os
import ssl

from tffs import errors

_CA_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE")


def make_tls_context() -> ssl.SSLContext:
    """Trusts every bundle that the environment names, or else certifi's."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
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

"""The image's health check. It cannot see the server's flags, so it tries both schemes."""

import contextlib
import http.client
import os
import ssl
import sys


def _is_healthy(port: int) -> bool:
    unverified = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    unverified.check_hostname = False
    unverified.verify_mode = ssl.CERT_NONE  # The certificate is self-signed, and this is loopback.
    for connection in (
        http.client.HTTPConnection("127.0.0.1", port, timeout=2),
        http.client.HTTPSConnection("127.0.0.1", port, timeout=2, context=unverified),
    ):
        with (
            contextlib.closing(connection),
            contextlib.suppress(OSError, http.client.HTTPException),
        ):
            connection.request("GET", "/_internal/healthcheck")
            if connection.getresponse().status == 200:
                return True
    return False


if __name__ == "__main__":
    sys.exit(0 if _is_healthy(int(os.environ.get("FAKE_GCS_PORT", "4443"))) else 1)

"""The image's health check. It cannot see the server's flags, so the server leaves it its URL."""

import contextlib
import os
import ssl
import sys
import urllib.request
from pathlib import Path

_URL_FILE_VARIABLE = "TFFS_EMULATOR_URL_FILE"


def leave_url(url: str) -> None:
    if path := os.environ.get(_URL_FILE_VARIABLE):
        # A server that cannot be checked should still serve.
        with contextlib.suppress(OSError):
            Path(path).write_text(url)


def direct_opener() -> urllib.request.OpenerDirector:
    """Reaches a server that we started: through no proxy, and trusting its own certificate."""
    unverified = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    unverified.check_hostname = False
    unverified.verify_mode = ssl.CERT_NONE
    return urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=unverified)
    )


def main() -> None:
    try:
        url = Path(os.environ[_URL_FILE_VARIABLE]).read_text()
        direct_opener().open(f"{url}/_internal/healthcheck", timeout=4).close()
    except (KeyError, OSError, ValueError) as error:
        sys.exit(f"unhealthy: {error!r}")


if __name__ == "__main__":
    main()

"""The emulator, or fake-gcs-server, in a Docker container."""

import argparse
import json
import shlex
import urllib.request
from collections.abc import Sequence
from typing import Any, Self

from tffs_emulator.healthcheck import direct_opener

try:
    from testcontainers.core.container import DockerContainer
    from testcontainers.core.wait_strategies import LogMessageWaitStrategy
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "EmulatorContainer needs testcontainers 4.13 or later: pip install -U testcontainers",
        name=error.name,
    ) from error

__all__ = ["EmulatorContainer"]


class EmulatorContainer(DockerContainer):  # type: ignore[misc]
    """A GCS server in a container, for a `with` block or for `start` and `stop`.

    Args:
        image: An image built from server/Dockerfile, or "fsouza/fake-gcs-server".
        command: The server's flags. It serves HTTP on port 4443 unless they say otherwise.
        **kwargs: Passed to testcontainers' `DockerContainer`.

    Raises:
        ValueError: `command` cannot be split into words, or its port is not a number.

    Example:
        ```python
        with EmulatorContainer(command="-backend memory") as container:
            os.environ["STORAGE_EMULATOR_HOST"] = container.url
        ```
    """

    def __init__(
        self,
        image: str = "tffs-emulator",
        command: str | Sequence[str] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(image, **kwargs)
        self.with_command(command or [])
        self.waiting_for(LogMessageWaitStrategy("server started at"))

    def with_command(self, command: str | Sequence[str]) -> Self:
        """Replace the server's flags, which are read as the constructor's `command` is."""
        flags = shlex.split(command) if isinstance(command, str) else list(command)
        given = self._given = _address_flags(flags)
        self._scheme = "https" if given.scheme == "https" else "http"
        self._port = given.port_http if given.scheme == "both" else given.port
        super().with_command(flags if given.scheme else ["-scheme", "http", *flags])
        self.with_exposed_ports(self._port)
        return self

    @property
    def url(self) -> str:
        """The started container's URL, for STORAGE_EMULATOR_HOST."""
        port = self.get_exposed_port(self._port)
        return f"{self._scheme}://{self.get_container_host_ip()}:{port}"

    def start(self) -> Self:
        """Start the container. The server is ready when this returns."""
        super().start()
        try:
            self._announce_url()
        except BaseException:
            self.stop()
            raise
        return self

    def _announce_url(self) -> None:
        """fake-gcs-server builds links from its configured address, not from the mapped one."""
        settings = {
            "externalUrl": self._given.external_url or self.url,
            "publicHost": self._given.public_host or self.url.partition("://")[2],
        }
        headers = {"Content-Type": "application/json"}
        if self._given.token:
            headers["Authorization"] = f"Bearer {self._given.token}"
        request = urllib.request.Request(
            f"{self.url}/_internal/config",
            json.dumps(settings).encode(),
            headers,
            method="PUT",
        )
        direct_opener().open(request, timeout=30).close()


def _address_flags(flags: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for name in ("scheme", "external-url", "public-host", "token"):
        parser.add_argument(f"-{name}", f"--{name}")
    parser.add_argument("-port", "--port", type=int, default=4443)
    parser.add_argument("-port-http", "--port-http", type=int, default=8000)
    try:
        return parser.parse_known_args(flags)[0]
    except argparse.ArgumentError as error:
        raise ValueError(f"cannot use the command {shlex.join(flags)!r}: {error}") from error

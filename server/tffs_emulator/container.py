"""The emulator, or fake-gcs-server, in a Docker container."""

import json
import urllib.request
from typing import Any, Self

try:
    from testcontainers.core.container import DockerContainer
    from testcontainers.core.wait_strategies import LogMessageWaitStrategy
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "EmulatorContainer needs testcontainers 4.13 or later: pip install -U testcontainers",
        name=error.name,
    ) from error

__all__ = ["EmulatorContainer"]

_PORT = 4443


class EmulatorContainer(DockerContainer):  # type: ignore[misc]
    """Serves HTTP from an image built from server/Dockerfile, or from fsouza/fake-gcs-server.

    Other keyword arguments go to testcontainers' `DockerContainer`.
    """

    def __init__(self, image: str = "tffs-emulator", **kwargs: Any) -> None:
        super().__init__(image, **kwargs)
        self.with_exposed_ports(_PORT)
        self.with_command(["-scheme", "http", "-port", str(_PORT)])
        self.waiting_for(LogMessageWaitStrategy("server started at"))

    @property
    def url(self) -> str:
        """The started container's URL, for STORAGE_EMULATOR_HOST."""
        return f"http://{self.get_container_host_ip()}:{self.get_exposed_port(_PORT)}"

    def start(self) -> Self:
        super().start()
        try:
            self._announce_url()
        except BaseException:
            self.stop()
            raise
        return self

    def _announce_url(self) -> None:
        """fake-gcs-server builds links from its configured address, not from the mapped one."""
        settings = {"externalUrl": self.url, "publicHost": self.url.removeprefix("http://")}
        request = urllib.request.Request(
            f"{self.url}/_internal/config",
            json.dumps(settings).encode(),
            {"Content-Type": "application/json"},
            method="PUT",
        )
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        direct.open(request, timeout=30).close()

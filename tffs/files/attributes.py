"""What code that was written for fsspec's own files reads from them."""

from typing import Any


class FsspecAttributes:
    fs: Any
    """Set by the filesystem that opened the file."""
    path: str

    @property
    def full_name(self) -> str:
        return str(self.fs.unstrip_protocol(self.path))

    @property
    def details(self) -> dict[str, Any]:
        return self.info()

    def info(self) -> dict[str, Any]:
        return dict(self.fs.info(self.path))

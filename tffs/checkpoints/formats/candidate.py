"""A file whose format is not known yet."""

import json
from typing import TYPE_CHECKING, Any

from tffs.checkpoints.formats.index import read_index_file
from tffs.checkpoints.formats.json_text import parse_json
from tffs.checkpoints.formats.sources import Source, Sources, open_for_index
from tffs.options import KIB

if TYPE_CHECKING:
    from tffs.checkpoints.formats.zip_directory import Archive


class Candidate:
    """What telling the formats apart has parsed is kept here for the one that reads the file."""

    def __init__(self, sources: Sources, source: Source) -> None:
        self.sources, self.source = sources, source
        self.file = open_for_index(source)
        self.start = self.file.head(4 * KIB)
        self.text = self.start.decode(json.detect_encoding(self.start), "replace").lstrip()
        self.is_json = self.text.startswith("{")
        self.is_zip = self.start.startswith((b"PK\x03\x04", b"PK\x05\x06"))
        self._document: Any = None
        self._archive: Archive | None = None

    def ends_with(self, magic: bytes) -> bool:
        start = self.file.size - len(magic)
        return start >= 0 and self.file.read(start, len(magic)) == magic

    def document(self) -> Any:
        if self._document is None:
            self._document = parse_json(read_index_file(self.file))
        return self._document

    def archive(self) -> "Archive":
        if self._archive is None:
            from tffs.checkpoints.formats.zip_directory import Archive  # zipfile is slow to import.

            self._archive = Archive(self.source, self.file)
        return self._archive

    def has_member(self, ending: str) -> bool:
        return self.is_zip and any(f"/{name}".endswith(ending) for name in self.archive().members)

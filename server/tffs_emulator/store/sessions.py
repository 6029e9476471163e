"""Work that spans requests: resumable uploads, XML multipart uploads and rewrites."""

import hashlib
import json
import secrets
import time
from dataclasses import dataclass

from cachetools import LRUCache

from tffs_emulator.store.blobs import Content, parse_content
from tffs_emulator.store.conditions import Conditions
from tffs_emulator.store.database import Database
from tffs_emulator.store.objects import Target
from tffs_emulator.values import Json

_LIFETIME = 7 * 24 * 3600


@dataclass(slots=True)
class Session:
    """Part 0 is the session itself; a multipart upload's parts have their own numbers."""

    id: str
    started: float
    state: Json
    content: Content = ()
    part: int = 0

    @property
    def target(self) -> Target:
        bucket, name, fields, conditions = self.state["target"]
        return Target(bucket, name, fields, Conditions(*conditions))


class Sessions:
    def __init__(self, database: Database) -> None:
        self._database = database
        # A running MD5 cannot be saved. Without it, an upload's is computed at the end.
        self.running_md5s: LRUCache[str, hashlib._Hash] = LRUCache(maxsize=4096)

    def start(self, kind: str, target: Target, **state: object) -> Session:
        flat = (target.bucket, target.name, target.fields, target.conditions)
        state |= {"kind": kind, "target": flat}
        session = Session(secrets.token_hex(24), time.time(), state)
        with self._database.transaction():
            self._database.delete_rows("sessions", "started < ?", session.started - _LIFETIME)
            self.save(session)
        return session

    def find(self, kind: str, session_id: str, part: int = 0) -> Session | None:
        row = self._database.execute(
            "SELECT started, state, content FROM sessions WHERE id = ? AND part = ?",
            (session_id, part),
        ).fetchone()
        if not row or row[0] < time.time() - _LIFETIME:
            return None
        session = Session(session_id, row[0], json.loads(row[1]), parse_content(row[2]), part)
        return session if session.state["kind"] == kind else None

    def save(self, session: Session) -> None:
        with self._database.transaction():
            self._database.delete_rows("sessions", "id = ? AND part = ?", session.id, session.part)
            row = (session.id, session.part, session.started, json.dumps(session.state))
            self._database.insert_row("sessions", row, session.content)

    def delete(self, session_id: str) -> None:
        with self._database.transaction():
            self._database.delete_rows("sessions", "id = ?", session_id)

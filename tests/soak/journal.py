"""What a worker has done, on the local disk, so that it outlives a kill."""

import json


class Journal:
    def __init__(self, folder, slot):
        self._path = folder / f"{slot}.jsonl"
        self._path.touch()

    def note(self, kind, value):
        with self._path.open("a") as file:
            file.write(json.dumps([kind, value]) + "\n")

    def values(self, kind):
        lines = self._path.read_text().split("\n")[:-1]
        return [value for noted, value in map(json.loads, lines) if noted == kind]

    def highest(self, kind):
        return max(self.values(kind), default=-1)

"""JSON from a file that nobody vouches for."""

import json
from typing import Any

from tffs.checkpoints.formats.index import Malformed
from tffs.checkpoints.names import quoted


def parse_json(text: bytes) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise Malformed("its JSON is nested too deeply") from None
    except ValueError as error:
        raise Malformed(f"its JSON is damaged or cut short: {error}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        for key, value in pairs:
            if result[key] != value:
                raise Malformed(f"its JSON gives {quoted(key)} twice, with different values")
    return result

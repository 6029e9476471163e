"""TensorFlow's glob syntax."""

import fnmatch
import re

MAGIC = "*?[\\"

_TOKEN = re.compile(r"\\(.)|\[\^(\]?[^\]]*\])|\[!?\]?[^\]]*\]", re.DOTALL)


def translate(segment: str) -> str:
    """It is fnmatch's, except that a backslash escapes and `[^x]` negates too."""

    def rewrite(token: re.Match[str]) -> str:
        if token[1]:
            return f"[{token[1]}]" if token[1] in "*?[" else token[1]
        return f"[!{token[2]}" if token[2] else token[0]

    return fnmatch.translate(_TOKEN.sub(rewrite, segment))

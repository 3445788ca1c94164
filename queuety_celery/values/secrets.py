"""The content of a ``SecretStr`` or ``SecretBytes`` once it is stored. Operators never see it."""

import re
from typing import Any

HIDDEN = "[redacted]"
MARK = '{"$type":"secret'

# It also takes one that the end of a preview cuts short.
_ENCODED = re.compile(re.escape(MARK) + r'(?:_bytes)?","value":"(?:[^"\\]+|\\.)*(?:"\}|["\\]?$)')


class SecretText(str):
    """Equal to its text, for a step that reads the state as a dict. It stays secret under any key."""

    def __repr__(self) -> str:
        return repr(HIDDEN)


class SecretBytes(bytes):
    def __repr__(self) -> str:
        return repr(HIDDEN)


def is_secret(value: Any) -> bool:
    return isinstance(value, SecretText | SecretBytes)


def hidden_in(encoded: str) -> str:
    return _ENCODED.sub(f'"{HIDDEN}"', encoded) if MARK in encoded else encoded

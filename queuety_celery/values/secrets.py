"""The content of a ``SecretStr`` or ``SecretBytes`` once it is stored. Operators never see it."""

import re
from collections.abc import Collection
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


def marked(value: Any, contents: Collection[str | bytes]) -> Any:
    """With these contents secret wherever they stand, as under an alias or after a serializer."""
    if not contents:
        return value
    if isinstance(value, dict):
        return {key: marked(member, contents) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [marked(member, contents) for member in value]
    if isinstance(value, str | bytes) and value in contents:
        return SecretText(value) if isinstance(value, str) else SecretBytes(value)
    return value

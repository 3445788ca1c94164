"""Hiding values from the people who use the dashboard and the command line."""

import re
from collections.abc import Sequence
from fnmatch import translate
from typing import Any

from . import codec

HIDDEN = "[redacted]"


class Redactor:
    """False if it has no pattern."""

    def __init__(self, patterns: Sequence[str] = ()) -> None:
        self._pattern = re.compile("|".join(map(translate, patterns)), re.IGNORECASE) if patterns else None

    def __bool__(self) -> bool:
        return self._pattern is not None

    def hides(self, key: str | None) -> bool:
        return bool(self._pattern and key is not None and self._pattern.match(key))

    def value(self, value: Any, key: str | None = None) -> Any:
        if self.hides(key):
            return HIDDEN
        if self and isinstance(value, dict):
            return {name: self.value(member, name) for name, member in value.items()}
        return [self.value(member) for member in value] if self and isinstance(value, list) else value

    def encoded(self, text: str, key: str | None = None) -> str:
        return codec.encode_trusted(self.value(codec.decode(text), key)) if self else text

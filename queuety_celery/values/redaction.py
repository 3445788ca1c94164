"""Hiding values from operators: those of the keys that ``queuety_redact`` names, and secrets."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import translate
from itertools import takewhile
from operator import eq
from typing import Any

from . import codec, secrets
from .secrets import HIDDEN as HIDDEN

# A shorter value would match all over a text. A longer one may have been cut short, so its start is enough.
_SHORTEST, _ENOUGH_TO_TELL = 3, 12
_QUOTED_PAIR = re.compile(
    r"""(['"])([^'"\n]{1,200})\1: ?(?:\w+\([^()\n]*\)?|'(?:[^'\\]|\\.)*'?|"(?:[^"\\]|\\.)*"?|[-\w.]+)"""
)


class Redactor:
    """False if it has no pattern."""

    def __init__(self, patterns: Sequence[str] = ()) -> None:
        self._pattern = re.compile("|".join(map(translate, patterns)), re.IGNORECASE) if patterns else None

    def __bool__(self) -> bool:
        return self._pattern is not None

    def hides(self, key: str | None) -> bool:
        return bool(self._pattern and isinstance(key, str) and self._pattern.match(key))

    def value(self, value: Any, key: str | None = None) -> Any:
        if self.hides(key) or secrets.is_secret(value):
            return HIDDEN
        if isinstance(value, dict):
            return {name: self.value(member, name) for name, member in value.items()}
        return [self.value(member) for member in value] if isinstance(value, list) else value

    def encoded(self, text: str, key: str | None = None) -> str:
        return codec.encode_trusted(self.value(codec.decode(text), key)) if self else secrets.hidden_in(text)

    def hidden_among(self, value: Any, is_hidden: bool = False, depth: int = 0) -> Iterator[str]:
        """The ways in which a message would spell the values inside ``value`` that are to be hidden."""
        if depth > codec.MAX_DEPTH:
            return  # a handler may have made its copy of the state contain itself
        if isinstance(value, Mapping):
            for key, member in value.items():
                yield from self.hidden_among(member, is_hidden or self.hides(key), depth + 1)
        elif isinstance(value, list | tuple):
            for member in value:
                yield from self.hidden_among(member, is_hidden, depth + 1)
        elif (is_hidden or secrets.is_secret(value)) and not isinstance(value, bool | None):
            text = bytes.decode(value, errors="replace") if isinstance(value, bytes) else f"{value}"
            yield from {text, str.__repr__(text)[1:-1]}

    def text(self, text: str, hidden: Iterable[str]) -> str:
        """An error's text without these values, and without those that it quotes after a hidden key."""
        for value in sorted({one for one in hidden if len(one) >= _SHORTEST}, key=len, reverse=True):
            start, done = value[:_ENOUGH_TO_TELL], 0
            while (at := text.find(start, done)) >= 0:
                end = at + sum(takewhile(bool, map(eq, text[at : at + len(value)], value)))
                text, done = f"{text[:at]}{HIDDEN}{text[end:]}", at + len(HIDDEN)
        return _QUOTED_PAIR.sub(self._pair, text) if self else text

    def _pair(self, pair: re.Match[str]) -> str:
        quote, key = pair.groups()
        return f"{quote}{key}{quote}: {quote}{HIDDEN}{quote}" if self.hides(key) else pair[0]

"""A canvas's arguments and results, stored as the app's JSON serializer would have sent them."""

import json
import re
from typing import Any

from celery import Celery
from kombu import serialization
from kombu.exceptions import EncodeError

from ...steps.canvas import MARK

# A quote inside a user's text has a backslash before it, so this finds only our own dicts.
_MARKED = re.compile(rf'\{{"{MARK}": "(\w+|-Infinity)"(?:, "type": "(\w*)")?\}}')
_SERIALIZERS: Any = vars(serialization)["registry"]
_UNCHANGED = frozenset([type(None), bool, int, str])
"""Every serializer delivers these as they are."""
_UNSTORABLE = "unstorable"


def _is_json(serializer: str) -> bool:
    return "json" in _SERIALIZERS.name_to_type.get(serializer, "")


def _delivered(value: Any, serializer: str) -> Any:
    content_type, encoding, data = serialization.dumps(value, serializer)
    return serialization.loads(data, content_type, encoding, accept=[content_type])


def unstorable(value: Any) -> dict[str, str]:
    """Stands for a result that Celery would have serialized only if another task had needed it."""
    return {MARK: _UNSTORABLE, "type": re.sub(r"\W", "_", type(value).__name__, flags=re.ASCII)}


class Values:
    def __init__(self, app: Celery) -> None:
        self._serializer = app.conf.task_serializer
        self._json = self._serializer if _is_json(self._serializer) else "json"
        self._content_type = _SERIALIZERS.name_to_type[self._json]

    def store(self, value: Any, serializer: str | None = None) -> Any:
        """Plain JSON values. Raises ``EncodeError``, also if ``serializer`` would deliver something else."""
        if type(value) in _UNCHANGED:
            return value
        text = serialization.dumps(value, self._json)[2]
        stored = json.loads(text, parse_constant=lambda word: {MARK: word})
        serializer = serializer or self._serializer
        if not _is_json(serializer) and self.load(stored) != _delivered(value, serializer):
            raise EncodeError(
                f"a durable canvas stores JSON, which would change a value that the serializer {serializer} "
                "keeps. Use lists and not tuples, and text as the keys of dicts"
            )
        return stored

    def load_arguments(self, stored: Any) -> Any:
        args, kwargs = stored
        is_plain = _UNCHANGED.issuperset(map(type, [*args, *kwargs.values()]))
        return [list(args), dict(kwargs)] if is_plain else self.load(stored)

    def load(self, stored: Any, *, strict: bool = True) -> Any:
        """Unless ``strict``, a result that could not be stored is None."""

        def unmarked(found: re.Match[str]) -> str:
            if found[1] == _UNSTORABLE and strict:
                raise EncodeError(f"The task before returned a {found[2]}, which is not JSON serializable.")
            return found[1] if found[1] in ("NaN", "Infinity", "-Infinity") else "null"

        text = _MARKED.sub(unmarked, json.dumps(stored))
        return serialization.loads(text, self._content_type, "utf-8", accept=[self._content_type])

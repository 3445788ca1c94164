"""Parsed definitions by hash, so that a step does not read its workflow again."""

import json
from collections.abc import Callable

from ...definition import Definition

_MOST = 256


class Definitions:
    def __init__(self) -> None:
        self._by_hash: dict[str, Definition] = {}

    def get(self, digest: str, fetch: Callable[[str], str]) -> Definition:
        definition = self._by_hash.get(digest)
        if definition is None:
            definition = Definition.from_document(json.loads(fetch(digest)))
            if len(self._by_hash) >= _MOST:
                self._by_hash.clear()
            self._by_hash[digest] = definition
        return definition

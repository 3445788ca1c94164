"""Parsed definitions by hash, so that a step does not read its workflow again."""

import json
from collections.abc import Callable
from hashlib import sha256

from ...definition import Definition
from ...values import codec
from ...values.formats import Damaged

_MOST = 256


class Definitions:
    def __init__(self) -> None:
        self._by_hash: dict[str, Definition] = {}

    def get(self, digest: str, fetch: Callable[[str], str]) -> Definition:
        definition = self._by_hash.get(digest)
        if definition is None:
            text = fetch(digest)
            # A release wrote whatever has the right hash, so any error in parsing that is a bug.
            if sha256(codec.to_bytes(text)).hexdigest() != digest:
                raise Damaged("its definition does not have its hash")
            definition = Definition.from_document(json.loads(text))
            if len(self._by_hash) >= _MOST:
                self._by_hash.clear()
            self._by_hash[digest] = definition
        return definition

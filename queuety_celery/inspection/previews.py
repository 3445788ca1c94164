"""State and outputs for a page: short values whole, and only the beginning of long ones."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

from ..engine.view import View
from ..store.queries import blobs
from ..values import codec
from ..values.redaction import HIDDEN, Redactor
from ..values.secrets import hidden_in
from ..values.state import Entries, State, long_digests
from .wording import shorten

WHOLE_BYTES = 2000
_PREVIEW_CHARACTERS = 300
_ONE_LINE = 80


@dataclass(frozen=True)
class Preview:
    key: str
    text: str
    digest: str | None = None
    """Set if the text is cut short."""
    size: int = 0


def readable(value: Any) -> str:
    text = json.dumps(plain := codec.shown(value), ensure_ascii=False)
    return text if len(text) <= _ONE_LINE else json.dumps(plain, ensure_ascii=False, indent=2)


def brief(encoded: str) -> str:
    """For text that is already in memory, and may be long."""
    if len(encoded) > WHOLE_BYTES:
        return shorten(hidden_in(encoded), _PREVIEW_CHARACTERS)
    return readable(codec.decode(encoded))


def preview(value: Any) -> str:
    return brief(codec.encode_trusted(value))


def some(entries: Entries, start: int, count: int) -> Entries:
    return dict(islice(entries.items(), start, min(start + count, max(len(entries), start))))


def beginnings(view: View, groups: Iterable[Entries]) -> dict[str, bytes]:
    digests = {digest for entries in groups for digest in long_digests(entries)}
    if view.context.settings.redactor:  # which does not work on a part of a value
        redact = view.context.settings.redactor.encoded
        return {digest: codec.to_bytes(redact(view.fetch(digest)))[:WHOLE_BYTES] for digest in digests}
    return view.query(lambda db: blobs.beginnings(db, view.run.id, digests, WHOLE_BYTES))


def shown(entries: Entries, begun: Mapping[str, bytes], redactor: Redactor) -> list[Preview]:
    found = []
    for key, entry in entries.items():
        if redactor.hides(key):
            found.append(Preview(key, HIDDEN))
            continue
        if isinstance(entry, str):
            found.append(Preview(key, brief(redactor.encoded(entry))))
            continue
        digest, size = str(entry[0]), int(entry[1])
        data = begun.get(digest, b"")
        if len(data) == size or 0 < len(data) < WHOLE_BYTES:
            found.append(Preview(key, brief(codec.from_bytes(data))))
        else:
            beginning = hidden_in(data.decode(errors="replace"))[:_PREVIEW_CHARACTERS]
            found.append(Preview(key, f"{beginning}…", digest, size))
    return found


def as_one_object(state: State, redactor: Redactor) -> str:
    members = (f"{codec.dump_json(key)}:{redactor.encoded(text, key)}" for key, text in state.texts().items())
    return "{" + ",\n".join(members) + "}"

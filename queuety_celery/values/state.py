"""A run's public state, held as one encoded entry per key.

A long entry is stored once, apart from the run, and appears here as a reference. So carrying,
snapshotting or branching over a large value costs nothing until somebody reads it.
"""

from collections.abc import Callable, Collection, Container, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from hashlib import sha256
from typing import Any

from .. import log_context
from ..errors import InvalidPayload
from . import codec

log = log_context.get_logger(__name__)

NEXT_STEP = "_next_step"
_MOST_NAMED = 5
_INLINE_CHARACTERS = 512

Entry = str | Sequence[Any]
"""Encoded text, or the ``(digest, size)`` of text in the blob table."""
Entries = Mapping[str, Entry]


def entries_of(values: object, what: str) -> dict[str, str]:
    """Encode a payload, a signal's data or any other dict that becomes part of a state."""
    if values is None:
        return {}
    if type(values) is not dict:
        values = codec.as_stored(values, what)
    if not isinstance(values, Mapping):
        raise InvalidPayload(f"{what} must be a dict or None, got {type(values).__name__}.")
    if NEXT_STEP in values:
        raise misplaced_jump(what)
    encoder = codec.Encoder(what)
    entries = {}
    for key, value in values.items():
        if not isinstance(key, str):
            raise InvalidPayload(f"{what} has the key {key!r:.80}, and keys must be strings.")
        entries[str.__str__(key)] = encoder.text(value, key)
    if (size := size_of(entries)) > codec.MAX_BYTES:
        raise codec.too_large(what, size)
    return entries


def misplaced_jump(what: str) -> InvalidPayload:
    return InvalidPayload(
        f"{what} has the key {NEXT_STEP!r}, which counts only in a plain dict that a handler returns. "
        "Leave it out, or give it another name."
    )


def output_entries(value: object, state: Container[str]) -> dict[str, str]:
    """Encode what a handler returned. In a dict, a new key that starts with ``_`` is a control value."""
    if not isinstance(value, Mapping):
        return entries_of(value, "output")
    control = [key for key in value if isinstance(key, str) and key.startswith("_") and key not in state]
    if lost := [repr(key[:80]) for key in control if key != NEXT_STEP][:_MOST_NAMED]:
        _warn_once(", ".join(lost), (log_context.current.get() or log_context.NO_RUN)["step_name"])
    left_out = set(control)
    return entries_of(
        {key: value[key] for key in value if key not in left_out} if control else value, "output"
    )


@lru_cache(maxsize=1024)
def _warn_once(keys: str, step_name: str | None) -> None:
    log.warning(
        "Left %s out of the output%s: a new key that starts with '_' is a control value, and is not stored. "
        "To keep such a value, rename its key or give it a first value in the payload.",
        *(keys, f" in step {step_name!r}" if step_name else ""),
    )


def pack_entry(entry: Entry, long_texts: dict[str, str]) -> Entry:
    """Turn a long entry into a reference, and add its text to ``long_texts``."""
    if not isinstance(entry, str) or len(entry) <= _INLINE_CHARACTERS:
        return entry
    data = codec.to_bytes(entry)
    digest = sha256(data).hexdigest()
    long_texts[digest] = entry
    return [digest, len(data)]


def long_digests(entries: Entries) -> list[str]:
    return [entry[0] for entry in entries.values() if not isinstance(entry, str)]


def size_of(entries: Entries) -> int:
    """Bytes of the entries as one compact JSON object."""
    values = (codec.byte_length(one) if isinstance(one, str) else int(one[1]) for one in entries.values())
    return 1 + sum(codec.byte_length(key) + 4 for key in entries) + sum(values)


@dataclass(frozen=True)
class State:
    entries: Entries
    fetch: Callable[[str], str]

    def text(self, entry: Entry) -> str:
        return entry if isinstance(entry, str) else self.fetch(entry[0])

    def texts(self) -> dict[str, str]:
        return {key: self.text(entry) for key, entry in self.entries.items()}

    def get(self, key: str) -> Any:
        return codec.decode(self.text(self.entries[key])) if key in self.entries else None

    def __contains__(self, key: object) -> bool:
        return key in self.entries

    def at(self, path: Sequence[str]) -> Any:
        """Raises ``LookupError`` with the path as Python spells it."""
        value: Any = {path[0]: self.get(path[0])} if path[0] in self else {}
        for key in path:
            if not isinstance(value, dict) or key not in value:
                raise LookupError("state" + "".join(f"[{key!r}]" for key in path))
            value = value[key]
        return value

    def to_dict(self) -> dict[str, Any]:
        return {key: self.get(key) for key in self.entries}

    def merged(self, output: Entries) -> "State":
        return State({**self.entries, **output}, self.fetch) if output else self

    def without(self, keys: Collection[str]) -> "State":
        if not keys:
            return self
        keys = set(keys)
        return State({key: entry for key, entry in self.entries.items() if key not in keys}, self.fetch)


class LazyState(MutableMapping[str, Any]):
    """A private copy of the state that loads each value on first use."""

    _UNREAD = object()

    def __init__(self, state: State) -> None:
        self._state = state
        self._values: dict[str, Any] = dict.fromkeys(state.entries, self._UNREAD)

    def __getitem__(self, key: str) -> Any:
        if self._values[key] is self._UNREAD:
            self._values[key] = self._state.get(key)
        return self._values[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self._values[key] = value

    def __delitem__(self, key: str) -> None:
        del self._values[key]

    def __contains__(self, key: object) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def loaded(self) -> dict[str, Any]:
        return {key: value for key, value in self._values.items() if value is not self._UNREAD}

    def __repr__(self) -> str:
        return f"<state with keys {list(self._values)}>"

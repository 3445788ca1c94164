"""A payload as the class of its workflow's ``state=`` makes it, so that every step reads the same values."""

from contextlib import suppress
from typing import Any

from ..errors import InvalidPayload
from . import codec, equality, records, secrets


def validated(kind: type, given: dict[str, Any], what: str) -> dict[str, Any]:
    """With its defaults and its conversions. Keys that the class lacks stay. Raises ``records.Mismatch``."""
    record, written = records.from_state(kind, given), {}
    with suppress(InvalidPayload):
        written = codec.as_stored(record, what, checks=False)
    state = _laid_over(given, written) if isinstance(written, dict) else given
    if _unsteady_fields(kind, record, state) != set():
        state = _key_by_key(kind, record, given, state)
    return dict(secrets.marked(state, records.secrets_in(record)))


def _key_by_key(kind: type, record: Any, given: dict[str, Any], wanted: dict[str, Any]) -> dict[str, Any]:
    """A key stays as it was given if its class would not read the result of its own validators again."""
    state, unsteady = given, _unsteady_fields(kind, record, given) or set()
    for key, value in wanted.items():
        found = _unsteady_fields(kind, record, {**state, key: value})
        if found is not None and found <= unsteady:
            state, unsteady = {**state, key: value}, found
    if unsteady:
        raise records.Mismatch(f"each step would read another {min(unsteady)}")
    return state


def _unsteady_fields(kind: type, record: Any, state: dict[str, Any]) -> set[str] | None:
    """Those that would be read differently from this state. None if it does not fit at all."""
    try:
        read = records.from_state(kind, state)
    except records.Mismatch:
        return None
    return {name for name, *pair in equality.field_pairs(record, read) if equality.difference(*pair)}


def _laid_over(below: Any, above: Any) -> Any:
    if isinstance(below, dict) and isinstance(above, dict):
        return {**below, **{key: _laid_over(below.get(key), one) for key, one in above.items()}}
    if isinstance(below, list) and isinstance(above, list) and len(below) == len(above):
        return list(map(_laid_over, below, above))
    return above

"""A payload as the class of its workflow's ``state=`` makes it, so that every step reads the same values."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ..errors import InvalidPayload
from . import codec, equality, records


def validated(kind: type, given: dict[str, Any], what: str) -> dict[str, Any]:
    """With its defaults and its conversions. Keys that the class lacks stay. Raises ``records.Mismatch``."""
    record, problem = records.from_state(kind, given), None
    for state in _candidates(record, given, what):
        with suppress(records.Mismatch):
            if not (problem := equality.difference(record, records.from_state(kind, state))):
                return state
    raise records.Mismatch(f"each step would read it differently, since {problem}")


def _candidates(record: Any, given: dict[str, Any], what: str) -> Iterator[dict[str, Any]]:
    with suppress(InvalidPayload):
        if isinstance(written := codec.as_stored(record, what, checks=False), dict):
            yield _laid_over(given, written)
            yield _laid_over(written, given)  # for a validator that must not see its own result
    yield given


def _laid_over(below: Any, above: Any) -> Any:
    if isinstance(below, dict) and isinstance(above, dict):
        return {**below, **{key: _laid_over(below.get(key), one) for key, one in above.items()}}
    if isinstance(below, list) and isinstance(above, list) and len(below) == len(above):
        return list(map(_laid_over, below, above))
    return above

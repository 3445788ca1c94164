"""When two of a user's values count as the same."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from typing import Any
from uuid import UUID

from . import records

_SEQUENCES = (list, tuple, deque)


def is_same(one: Any, other: Any) -> bool:
    """As ``==`` for stored values, except that True is not 1, and that a UUID equals its text."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(is_same(one[key], other[key]) for key in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(is_same, one, other))
    if isinstance(one, UUID) != isinstance(other, UUID):
        return str(one) == str(other)
    return bool(one == other) and isinstance(one, bool) == isinstance(other, bool)


def change_on_reading(record: Any, stored: Any, path: str = "") -> str | None:
    """What would differ if a step read ``stored`` as the record's class. It names fields, and no values."""
    try:
        read = records.from_value(records.class_of(record), stored)
    except records.Mismatch as problem:
        return f"{path or 'it'} could not be read ({problem})"
    return difference(record, read, path)


def difference(given: Any, read: Any, path: str = "") -> str | None:
    """Where no class says what a value is, a tuple may come back as a list, and a model as a dict."""
    pairs: Iterable[tuple[str, Any, Any]]
    if records.is_class(type(given)) and type(read) is dict and records.can_be_read(records.class_of(given)):
        return change_on_reading(given, read, path)
    if records.is_class(type(given)):
        if type(given) is not type(read) and not _is_parameterised(type(read), type(given)):
            return _changed(path, given, read)
        pairs = ((f"{path}.{name}".lstrip("."), one, other) for name, one, other in field_pairs(given, read))
    elif isinstance(given, Mapping) and isinstance(read, Mapping) and given.keys() == read.keys():
        pairs = ((f"{path}[{key!r:.80}]", given[key], read[key]) for key in given)
    elif isinstance(given, _SEQUENCES) and isinstance(read, _SEQUENCES) and len(given) == len(read):
        pairs = ((f"{path}[{at}]", *pair) for at, pair in enumerate(zip(given, read, strict=True)))
    else:
        return None if _is_equal(given, read) else _changed(path, given, read)
    return next(filter(None, (difference(one, other, at) for at, one, other in pairs)), None)


def field_pairs(given: Any, read: Any) -> Iterator[tuple[str, Any, Any]]:
    """Without plain defaults that were never set, which Pydantic converts only when it reads them."""
    ours, theirs, kind = records.fields_of(given), records.fields_of(read), type(given)
    converted = (str, int, float, *[Enum] * bool(getattr(kind, "model_config", {}).get("use_enum_values")))
    for name in {**ours, **theirs}:
        field, value = getattr(kind, "model_fields", {}).get(name), ours.get(name)
        if not (
            field
            and name not in given.model_fields_set
            and value is field.default
            and isinstance(value, converted)
        ):
            yield name, value, theirs.get(name)


def _is_parameterised(kind: type, generic: type) -> bool:
    return getattr(kind, "__pydantic_generic_metadata__", {}).get("origin") is generic


def _is_equal(given: Any, read: Any) -> bool:
    if isinstance(read, Enum) and not isinstance(given, Enum):  # a default, which Pydantic does not check
        read = read.value
    has_no_equality = type(given) is type(read) and not any(
        "__eq__" in vars(base) for base in type(given).__mro__[:-1]
    )
    return (has_no_equality and not isinstance(given, Enum | Iterator)) or (given == read) is True


def _changed(path: str, given: Any, read: Any) -> str:
    was, would_be = type(given).__name__, type(read).__name__
    how = "with another value" if was == would_be else f"as {would_be} in place of {was}"
    return f"{path or 'it'} would come back {how}"

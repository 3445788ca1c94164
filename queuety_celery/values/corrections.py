"""Fitting what an operator has typed to the state that it is meant for. JSON alone has too few types."""

from base64 import b64encode
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from typing import Any
from uuid import UUID

from ..errors import InvalidPayload
from . import parsing
from .secrets import HIDDEN, SecretText
from .state import State

_ABSENT = object()


def fitted(given: Any, state: State, *, insists: bool = True) -> Any:
    """Each value with the type that the state has in its place. Unless it ``insists``, a misfit stays."""
    if not isinstance(given, dict):
        return given
    return {
        key: _fit(one, state.get(key) if key in state else _ABSENT, key, insists)
        for key, one in given.items()
    }


def applied(
    given: Mapping[str, Any], remove: Sequence[str], state: State
) -> tuple[dict[str, Any], list[str]]:
    """The values to set and the keys to remove. Dicts are merged at any depth, and ``remove`` has paths."""
    values = {key: _merged(state.get(key), one) for key, one in fitted(dict(given), state).items()}
    removed = []
    for text in dict.fromkeys(remove):
        keys = (text,) if text in state else parsing.path(text)
        if _holder(given, keys) is not None:
            raise InvalidPayload(f"The key {text!r} is both set and removed. Leave it out of one.")
        if len(keys) == 1 and keys[0] in state:
            removed.append(keys[0])
            continue
        if keys[0] in state:
            values.setdefault(keys[0], state.get(keys[0]))
        if (holder := _holder(values, keys)) is None:
            known = ", ".join(state.entries) or "none"
            raise InvalidPayload(f"The state has no key {text!r:.200} to remove. Its keys are {known:.500}.")
        del holder[keys[-1]]
    return {key: one for key, one in values.items() if key not in removed}, removed


def _holder(value: Any, keys: Sequence[str]) -> Any:
    """The dict that has the last of the keys, if the path exists."""
    for key in keys[:-1]:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, dict) and keys[-1] in value else None


def _merged(current: Any, given: Any) -> Any:
    if isinstance(current, dict) and isinstance(given, dict):
        return {**current, **{key: _merged(current.get(key), one) for key, one in given.items()}}
    return given


def _fit(given: Any, current: Any, path: str, insists: bool, *, is_in_place: bool = True) -> Any:
    if isinstance(given, dict):
        members = current if isinstance(current, dict) else {}
        return {
            key: _fit(one, members.get(key, _ABSENT), f"{path}.{key}", insists, is_in_place=is_in_place)
            for key, one in given.items()
        }
    if isinstance(given, list):
        items = current if isinstance(current, list) and current else [_ABSENT]
        # With two items changed, they may have changed places.
        is_in_place &= len(items) == len(given) and sum(map(_is_changed, given, items)) < 2
        return [
            _fit(one, items[min(at, len(items) - 1)], f"{path}[{at}]", insists, is_in_place=is_in_place)
            for at, one in enumerate(given)
        ]
    if given == HIDDEN:
        if current is _ABSENT or not is_in_place:
            raise InvalidPayload(
                f"{path} is {HIDDEN}, and there is no telling which value that hides. Type it out."
            )
        return current
    try:
        return _converted(given, current)
    except (ValueError, ArithmeticError, parsing.Unclear):
        if not insists:
            return given
        raise InvalidPayload(
            f"{path} is of type {type(current).__name__}, and {given!r:.80} is not written as one. "
            "Write it as the state shows it, or remove the key first to give it another type."
        ) from None


def _is_changed(given: Any, current: Any) -> bool:
    if isinstance(given, dict) and isinstance(current, dict):
        return any(_is_changed(one, current.get(key)) for key, one in given.items())
    with suppress(InvalidPayload):
        return bool(_fit(given, current, "", insists=False) != current)
    return True


def _converted(given: Any, current: Any) -> Any:
    if isinstance(current, Decimal) and type(given) in (int, str, parsing.TypedNumber):
        return Decimal(getattr(given, "text", given))
    if type(given) in (int, parsing.TypedNumber) and isinstance(current, SecretText):
        return SecretText(getattr(given, "text", given))
    if type(given) in (int, bool, parsing.TypedNumber) and isinstance(current, date | time | UUID | bytes):
        raise ValueError
    if type(given) is not str:
        return given
    if isinstance(current, bool):
        raise ValueError
    if type(current) in (int, float) and given.strip().lstrip("-").replace(".", "", 1).isdigit():
        raise ValueError  # a number in quotes
    if isinstance(current, bytes) and given != b64encode(current).decode():
        raise ValueError
    if isinstance(current, datetime):
        return _moment(parsing.local_moment(given), current)
    if isinstance(current, date | time):
        return type(current).fromisoformat(given.strip())
    if isinstance(current, UUID | SecretText):
        return type(current)(given)
    return current if isinstance(current, bytes) else given


def _moment(given: datetime, current: datetime) -> datetime:
    if given.tzinfo is None and current.utcoffset() == timedelta(0):
        return given.replace(tzinfo=timezone.utc)
    if (given.tzinfo is None) != (current.tzinfo is None):
        raise ValueError
    return given.astimezone(current.tzinfo) if current.tzinfo else given
